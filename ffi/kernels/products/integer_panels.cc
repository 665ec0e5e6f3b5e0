// Panels of weights as bytes, and what surrounds the microkernel: zero points and scales.

#include "kernels/products/integers.h"

namespace jaxquant::JQ_BUILD {
namespace {

constexpr int64_t kMaxSegments = kPanelLength / 8;

template <class Dot>
JQ_INLINE void store_quad(const Panel& panel, int64_t index, int64_t output, U32 quad) {
  JQ_UNROLL for (int part = 0; part < Dot::kParts; ++part)
      store(panel.at(index * Dot::kParts + part, output), Dot::weights(quad, part));
}

template <class Dot, class Levels>
JQ_NOINLINE void pack_rows(const Levels& shared, Codes codes, Panel panel) {
  const Levels levels = shared;
  for (int64_t n = 0; n < length_of(panel.outputs); n += kLanes) {
    for (int64_t k = 0; k < length_of(panel.k); k += Levels::kCodes) {
      decltype(levels.bytes(nullptr)) bytes[kLanes];
      U32 buffer[kLanes];
      Column column = codes.column(panel.outputs.begin + n, kLanes,
                                   (panel.k.begin + k) * Levels::kBits / 8, buffer);
      JQ_UNROLL for (auto& row : bytes) row = levels.bytes(column.next());
      transpose_loads(bytes);
      JQ_UNROLL for (int i = 0; i < kLanes; ++i) {
        JQ_UNROLL for (int j = 0; j < Levels::kQuads; ++j)
            store_quad<Dot>(panel, k / 4 + i * Levels::kQuads + j, n, levels.quad(bytes[i], j));
      }
    }
  }
}

template <class Dot, class Levels>
JQ_NOINLINE void pack_columns(const Levels& shared, Codes codes, Panel panel) {
  const Levels levels = shared;
  const int64_t depth = length_of(panel.k);
  for (int64_t k = 0; k < depth; k += 4) {
    for (int64_t n = 0; n < length_of(panel.outputs); n += Levels::kCodes) {
      decltype(levels.bytes(nullptr)) bytes[4];
      U32 buffer[4];
      Column column =
          codes.column(panel.k.begin + k, 4, (panel.outputs.begin + n) * Levels::kBits / 8, buffer);
      JQ_UNROLL for (auto& row : bytes) row = levels.bytes(column.next());
      stack_rows(bytes);
      JQ_UNROLL for (int i = 0; i < 4; ++i) {
        U32 quads[Levels::kQuads];
        JQ_UNROLL for (int j = 0; j < Levels::kQuads; ++j) quads[j] = levels.quad(bytes[i], j);
        interleave(quads);
        JQ_UNROLL for (int j = 0; j < Levels::kQuads; ++j)
            store_quad<Dot>(panel, k / 4, n + (i * Levels::kQuads + j) * kLanes, quads[j]);
      }
    }
  }
}

template <class Dot>
struct Microkernel {
  // The register tile is Dot::kMR rows by this many vectors.
  static constexpr int kNRVectors = Dot::kNRVectors;

  const uint32_t *weights, *inputs;
  const Segment* segments;
  int64_t segments_in_row, segment_quads, quads, outputs;
  // For each segment, the line of parameters that begins at lines[segment]. No scales: no scaling.
  const float *scales, *zero_points;
  const int32_t* lines;
  const uint32_t* weight_sums;  // A line for each segment, if the inputs have zero points.

  // Calls `use(segment, output, sums)` with sum x w, for each tile.
  template <int kRows, class Use>
  JQ_INLINE void for_each_sum(int64_t row, Use use) const {
    for (int64_t n = 0; n < outputs; n += kNRVectors * kLanes) {
      for (int64_t q = 0, s = 0; q < quads; q += segment_quads, ++s) {
        U32 sums[kRows][kNRVectors];
        JQ_UNROLL for (int m = 0; m < kRows; ++m) {
          JQ_UNROLL for (U32& sum : sums[m]) sum = splat(segment(row + m, s).start);
        }
        Dot::add_quads(weights + q * Dot::kParts * kMicropanelWidth + n,
                       inputs + row * kKCWords + q * Dot::kParts, min(segment_quads, quads - q),
                       sums);
        use(s, n, sums);
      }
    }
  }

  template <int kRows>
  JQ_INLINE void multiply(int64_t row, float* totals) const {
    if (scales && !zero_points && !weight_sums) return add_to<kRows, true>(row, totals);
    add_to<kRows, false>(row, totals);
  }

  JQ_INLINE const Segment& segment(int64_t row, int64_t s) const {
    return segments[row * segments_in_row + s];
  }

  // kSymmetric says that there are scales, and no zero points.
  template <int kRows, bool kSymmetric>
  JQ_NOINLINE void add_to(int64_t row, float* totals) const {
    const Microkernel kernel = *this;
    kernel.template for_each_sum<kRows>(
        row, [&](int64_t s, int64_t first, auto& sums) JQ_INLINE_LAMBDA {
          // Totals that the compiler kept in registers would only push the sums out.
          float* in_memory = totals + first;
          asm volatile("" : "+r"(in_memory));
          const Staged staged = {kernel.scales, kSymmetric ? nullptr : kernel.zero_points, 0};
          if (kSymmetric && !staged.scales) __builtin_unreachable();
          const int64_t line = kernel.lines[s] + first;
          JQ_UNROLL for (int m = 0; m < kRows; ++m) {
            // Field by field, since GCC would copy the whole of it through the stack.
            const Segment& given = kernel.segment(row + m, s);
            const Segment x = {0, given.rest, given.scale, given.sum, given.zero_point};
            JQ_UNROLL for (int v = 0; v < kNRVectors; ++v) {
              U32 sum = finished<Dot>(sums[m][v], x);
              if (!kSymmetric && kernel.weight_sums)
                sum -= load<U32>(kernel.weight_sums + s * kMicropanelWidth + first + v * kLanes) *
                       x.zero_point;
              add_segment(sum, x, staged, line + v * kLanes,
                          in_memory + m * kMicropanelWidth + v * kLanes);
            }
          }
        });
  }
};

template <class Dot>
class Product {
 public:
  static constexpr int kMR = Dot::kMR, kPerWord = 4 / Dot::kParts;

  Product(const ProductJob& job, const Task& task, const ByteDecoder& decoder, Scratch& scratch)
      : job_(job),
        decoder_(decoder),
        inputs_(job),
        codes_(job.weights, task.matrix),
        parameters_(job.weights, task.matrix, scratch) {}

  void pack(const Panel& panel) {
    const Weights& weights = job_.weights;
    const Range blocks = blocks_of(panel.k, weights.k_block);
    if (!is_one_block(job_) || is_present(weights.zero_point))
      staged_ = parameters_.by_output(blocks, panel.outputs);
    if (is_one_block(job_)) staged_.scales = nullptr;
    int64_t line = 0, block_end = (blocks.begin + 1) * weights.k_block;
    for (int64_t k = panel.k.begin, s = 0; k < panel.k.end; k += job_.schedule.segment, ++s) {
      if (k >= block_end) line += staged_.stride, block_end += weights.k_block;
      lines_[s] = int32_t(line);
    }
    decoder_.dispatch_any([&](const auto& levels, auto dot) {
      if constexpr (std::is_same_v<decltype(dot), Dot>)
        weights.is_kn ? pack_columns<Dot>(levels, codes_, panel)
                      : pack_rows<Dot>(levels, codes_, panel);
    });
  }

  Microkernel<Dot> microkernel_for(const Panel& panel, const Micropanel& micropanel) {
    const int64_t segment = job_.schedule.segment, depth = micropanel.k.begin - panel.k.begin;
    const auto from_first = [&](const float* line) {
      return line ? line + micropanel.first_output : line;
    };
    // The last run of codes must be whole. Its inputs are zero past the end.
    const int64_t length = ceil_to(length_of(micropanel.k), decoder_.bits <= 2 ? 16 : 8);
    Microkernel<Dot> kernel = {
        panel.at(depth / kPerWord, micropanel.first_output),
        inputs_.packed(micropanel.kc_index, 0) + micropanel.offset / kPerWord,
        inputs_.segments(micropanel.kc_index, 0) + quotient(micropanel.offset, segment),
        inputs_.segments_in_kc(),
        segment / 4,
        length / 4,
        micropanel.outputs,
        from_first(staged_.scales),
        from_first(staged_.zero_points),
        lines_ + quotient(depth, segment),
        nullptr};
    if (inputs_have_zero_points(job_)) {
      kernel.template for_each_sum<1>(inputs_.row_of_ones(), [&](int64_t s, int64_t n, auto& sums) {
        for (int v = 0; v < Dot::kNRVectors; ++v)
          store(weight_sums_ + s * kMicropanelWidth + n + v * kLanes,
                finished<Dot>(sums[0][v], kernel.segment(inputs_.row_of_ones(), s)));
      });
      kernel.weight_sums = weight_sums_;
    }
    return kernel;
  }

 private:
  const ProductJob& job_;
  const ByteDecoder& decoder_;
  IntegerInputs inputs_;
  Codes codes_;
  Parameters parameters_;
  Staged staged_ = {};
  int32_t lines_[kMaxSegments];
  alignas(U32) uint32_t weight_sums_[kMaxSegments * kMicropanelWidth];
};

template <class Dot>
JQ_NOINLINE void multiply(const ProductJob& job, const Task& task, const ByteDecoder& decoder,
                          Scratch& scratch, Totals totals) {
  Product<Dot> product(job, task, decoder, scratch);
  multiply_by_panels(job, task, product, scratch.panel, totals);
}

}  // namespace

// For 8-bit codes.
void pack_wide(const ByteDecoder& decoder, const Codes& codes, bool is_kn, const Panel& panel) {
  const ByteLevels<8, false> levels(decoder.mapping);
  is_kn ? pack_columns<WideDot>(levels, codes, panel) : pack_rows<WideDot>(levels, codes, panel);
}

void multiply_integer_panels(const ProductJob& job, const Task& task, Scratch& scratch,
                             Totals totals) {
  const ByteDecoder decoder(job);
  decoder.dispatch_any(
      [&](const auto&, auto dot) { multiply<decltype(dot)>(job, task, decoder, scratch, totals); });
  add_offsets(job, task, {0, job.k}, scratch, totals);
}

}  // namespace jaxquant::JQ_BUILD
