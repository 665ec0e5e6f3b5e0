// Panels of dequantized weights, and the float microkernel.

#include "kernels/products/floats.h"

namespace jaxquant::JQ_BUILD {
namespace {

struct Microkernel {
  // The register tile, MR x NR: 6 x 64 on AVX-512, and 6 x 16 on AVX2 and NEON.
  static constexpr int kMR = 6, kNRVectors = kRegisters / 8;

  const uint32_t* weights;
  const float* inputs;
  int64_t depth, outputs;

  template <int kRows>
  JQ_NOINLINE void multiply(int64_t row, float* totals) const {
    const float* x = inputs + row * kKCWords;
    for (int64_t n = 0; n < outputs; n += kNRVectors * kLanes) {
      F32 sums[kRows][kNRVectors] = {};
      const uint32_t* line = weights + n;
      _Pragma("GCC unroll 2") for (int64_t k = 0; k < depth; ++k, line += kMicropanelWidth) {
        F32 w[kNRVectors];
        JQ_UNROLL for (int v = 0; v < kNRVectors; ++v) w[v] = load<F32>(line + v * kLanes);
        JQ_UNROLL for (int m = 0; m < kRows; ++m) {
          const F32 input = splat(x[m * kKCWords + k]);
          JQ_UNROLL for (int v = 0; v < kNRVectors; ++v) sums[m][v] =
              multiply_add(input, w[v], sums[m][v]);
        }
      }
      JQ_UNROLL for (int m = 0; m < kRows; ++m) {
        JQ_UNROLL for (int v = 0; v < kNRVectors; ++v) {
          float* total = totals + m * kMicropanelWidth + n + v * kLanes;
          store(total, load<F32>(total) + sums[m][v]);
        }
      }
    }
  }
};

// A tile of MR pixels by one vector, in which a lane multiplies its own channel of each pixel.
struct DepthwiseMicrokernel {
  const ProductJob& job;
  const uint32_t* weights;
  Range taps, channels;

  template <int kRows>
  JQ_NOINLINE void multiply(int64_t row, float* totals) const {
    const auto as = [&](auto type) { return add_taps<kRows>(type, row, totals); };
    if (!if_hot<kF32, kBF16>(job.inputs.format.type, as)) as(job.inputs.format.type);
  }

  template <int kRows, class Source>
  JQ_INLINE bool add_taps(Source type, int64_t row, float* totals) const {
    const Coder coder(job.inputs.format);
    const int64_t* pixels = job.inputs.pixels + (job.prepared_rows.begin + row) * job.k;
    const int64_t width = bits_of(type) / 8, pitch = job.n * width, patch = job.k;
    for (int64_t n = 0; n < length_of(channels); n += kLanes) {
      F32 sums[kRows] = {};
      for (int64_t k = taps.begin; k < taps.end; ++k) {
        const F32 w = load<F32>(weights + (k - taps.begin) * kMicropanelWidth + n);
        JQ_UNROLL for (int m = 0; m < kRows; ++m) {
          const int64_t pixel = pixels[m * patch + k];
          if (pixel < 0) continue;
          const int64_t byte = pixel * pitch + (channels.begin + n) * width;
          sums[m] =
              multiply_add(coder.read(type, readable_at(job.inputs.values, byte), 0), w, sums[m]);
        }
      }
      JQ_UNROLL for (int m = 0; m < kRows; ++m) {
        float* total = totals + m * kMicropanelWidth + n;
        store(total, load<F32>(total) + sums[m]);
      }
    }
    return true;
  }
};

// A panel's parameters, and for each step along its K, which line of them applies.
struct Scaling {
  Staged staged;
  const uint16_t* lines;

  template <class Levels>
  JQ_INLINE F32 origin(const Levels& levels, int64_t at) const {
    return levels.origin(staged.zero_points ? load<F32>(staged.zero_points + at) : F32{});
  }
};

// (N, K) weights are transposed while they are still codes, which are fewer vectors than floats.
template <class Levels>
JQ_NOINLINE void pack_rows(const Levels& shared, Codes codes, Scaling scaling, Panel panel) {
  const Levels levels = shared;
  const int64_t depth = length_of(panel.k);
  for (int64_t n = 0; n < length_of(panel.outputs); n += kLanes) {
    for (int64_t first = 0; first < depth; first += Levels::kCodes) {
      decltype(levels.words(nullptr)) words[kLanes];
      U32 buffer[kLanes];
      Column column = codes.column(panel.outputs.begin + n, kLanes,
                                   (panel.k.begin + first) * Levels::kBits / 8, buffer);
      JQ_UNROLL for (auto& row : words) row = levels.words(column.next());
      transpose_loads(words);
      for (int64_t i = 0, k = first; i < kLanes && k < depth; ++i, k += Levels::kRun) {
        const auto unpack = [&](int j, int line) JQ_INLINE_LAMBDA {
          const int64_t at = line * scaling.staged.stride + n;
          return levels.level(words[i], j, scaling.origin(levels, at)) *
                 load<F32>(scaling.staged.scales + at);
        };
        uint32_t* lines = panel.at(k, n);
        if (const int line = scaling.lines[k]; line == scaling.lines[k + Levels::kRun - 1]) {
          F32 run[Levels::kRun];
          JQ_UNROLL for (int j = 0; j < Levels::kRun; ++j) run[j] = unpack(j, line);
          JQ_UNROLL for (int j = 0; j < Levels::kRun; ++j)
              store(lines + j * kMicropanelWidth, run[j]);
        } else {
          _Pragma("GCC unroll 1") for (int j = 0; j < Levels::kRun; ++j) {
            store(lines + j * kMicropanelWidth, unpack(j, scaling.lines[k + j]));
          }
        }
      }
    }
  }
}

template <class Levels>
JQ_NOINLINE void pack_columns(const Levels& shared, Codes codes, Scaling scaling, Panel panel) {
  const Levels levels = shared;
  const int64_t depth = length_of(panel.k);
  for (int64_t k = 0; k < depth; ++k) {
    const int64_t line = scaling.lines[k] * scaling.staged.stride;
    for (int64_t n = 0; n < length_of(panel.outputs); n += Levels::kCodes) {
      U32 buffer;
      Column column = codes.column(panel.k.begin + k, 1,
                                   (panel.outputs.begin + n) * Levels::kBits / 8, &buffer);
      const auto words = levels.words(column.next());
      JQ_UNROLL for (int i = 0; i < Levels::kRun; ++i) {
        const int64_t at = line + n + i * kLanes;
        const F32 level = level_in_order(levels, words, i, scaling.origin(levels, at));
        store(panel.at(k, n + i * kLanes), level * load<F32>(scaling.staged.scales + at));
      }
    }
  }
}

void add_offsets(const float* offsets, Scaling scaling, Panel panel) {
  for (int64_t k = 0; k < length_of(panel.k); ++k) {
    const float* line = offsets + scaling.lines[k] * scaling.staged.stride;
    for (int64_t n = 0; n < length_of(panel.outputs); n += kLanes)
      store(panel.at(k, n), load<F32>(panel.at(k, n)) + load<F32>(line + n));
  }
}

class Product {
 public:
  static constexpr int kMR = Microkernel::kMR, kPerWord = 1;

  Product(const ProductJob& job, const Task& task, Scratch& scratch)
      : weights_(job.weights),
        inputs_(job),
        codes_(job.weights, task.matrix),
        parameters_(job.weights, task.matrix, scratch) {}

  void pack(const Panel& panel) {
    const Range blocks = blocks_of(panel.k, weights_.k_block);
    number_lines(min((blocks.begin + 1) * weights_.k_block - panel.k.begin, kPanelLength));
    const Scaling scaling = {parameters_.by_output(blocks, panel.outputs), lines_};
    with_levels(weights_.format, is_present(weights_.zero_point), [&](const auto& levels) {
      weights_.is_kn ? pack_columns(in_order(levels, weights_.format), codes_, scaling, panel)
                     : pack_rows(levels, codes_, scaling, panel);
    });
    if (is_present(weights_.offset))
      add_offsets(parameters_.offsets_by_output(blocks, panel.outputs), scaling, panel);
  }

  Microkernel microkernel_for(const Panel& panel, const Micropanel& micropanel) const {
    uint32_t* lines = panel.at(micropanel.k.begin - panel.k.begin, micropanel.first_output);
    // What lies past the last output could be subnormal, which is slow to multiply.
    const int64_t excess = kMicropanelWidth - micropanel.outputs;
    for (int64_t k = 0; excess && k < length_of(micropanel.k); ++k)
      std::memset(lines + k * kMicropanelWidth + micropanel.outputs, 0, excess * sizeof(float));
    return {lines, inputs_.packed(micropanel.kc_index, 0) + micropanel.offset,
            length_of(micropanel.k), micropanel.outputs};
  }

 private:
  void number_lines(int64_t first_block_end) {
    if (first_block_end == numbered_for_) return;
    numbered_for_ = first_block_end;
    for (int64_t k = 0, line = 0, end = first_block_end; k < kPanelLength; ++k) {
      if (k == end) ++line, end += weights_.k_block;
      lines_[k] = uint16_t(line);
    }
  }

  const Weights& weights_;
  FloatInputs inputs_;
  Codes codes_;
  Parameters parameters_;
  int64_t numbered_for_ = 0;
  uint16_t lines_[kPanelLength];
};

struct DepthwiseProduct : Product {
  const ProductJob& job;

  DepthwiseMicrokernel microkernel_for(const Panel& panel, const Micropanel& micropanel) const {
    const int64_t first = panel.outputs.begin + micropanel.first_output;
    return {job,
            Product::microkernel_for(panel, micropanel).weights,
            micropanel.k,
            {first, first + micropanel.outputs}};
  }
};

}  // namespace

void multiply_float_panels(const ProductJob& job, const Task& task, Scratch& scratch,
                           Totals totals) {
  const auto by = [&](auto product) {
    multiply_by_panels(job, task, product, scratch.panel, totals);
  };
  job.schedule.loop == Loop::kDepthwise ? by(DepthwiseProduct{{job, task, scratch}, job})
                                        : by(Product(job, task, scratch));
}

}  // namespace jaxquant::JQ_BUILD
