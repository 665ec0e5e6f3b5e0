// Winograd's F(2 x 2, 3 x 3), in exact integers. A *tile* of 2 x 2 results takes 16 products for
// each channel where patches take 36. Along each of the two axes,
//
//   inputs  d -> (d0 - d2, d1 + d2, d2 - d1, d1 - d3)
//   filters g -> (2 g0, g0 + g1 + g2, g0 - g1 + g2, 2 g2)
//   sums    m -> (m0 + m1 + m2, m1 - m2 - m3), which is twice the results.
//
// These *terms* need 12 bits. So it pays only where the microkernel gives a byte 16 bits anyway.

#include "kernels/products/integers.h"

namespace jaxquant::JQ_BUILD {
namespace {

constexpr int kTaps = 9, kTerms = 16;
constexpr int kVectors = 2, kWidth = kVectors * kLanes;  // A panel is NR wide.
constexpr int64_t kChannelsAtOnce = sizeof(U32);
constexpr int64_t kMaxChannels = 2 * kMaxTaskResults / (kTerms / 2 * kWidth);
constexpr bool kIsFaster = WideDot::kParts == 2;
static_assert(!kIsFaster || 4 * kTaps * kMaxChannels * 255 * 128 <= INT32_MAX);

// A tile's row has the words of one term after another. A panel has a line for each of those.
struct Layout {
  int64_t channels, term_words, row_words;

  // Without the extra line, all rows would compete for the same few sets of the cache.
  explicit Layout(const ProductJob& job)
      : channels(job.k / kTaps),
        term_words(ceil_to(channels, kChannelsAtOnce) / 2),
        row_words(kTerms * term_words + kMaxVectorBytes / sizeof(uint32_t)) {}

  uint32_t* row(const ProductJob& job, int64_t index) const {
    return reinterpret_cast<uint32_t*>(job.prepared) + index * row_words;
  }
};

// Takes `get(y, x)` through `step` along both axes, and gives that to `put(y, x, value)`.
template <int kFrom, int kTo, class Vector, class Step, class Get, class Put>
JQ_INLINE void transform(Step step, Get get, Put put) {
  Vector halfway[kTo][kFrom];
  JQ_UNROLL for (int x = 0; x < kFrom; ++x) {
    Vector from[kFrom], to[kTo];
    JQ_UNROLL for (int y = 0; y < kFrom; ++y) from[y] = get(y, x);
    step(from, to);
    JQ_UNROLL for (int y = 0; y < kTo; ++y) halfway[y][x] = to[y];
  }
  JQ_UNROLL for (int y = 0; y < kTo; ++y) {
    Vector to[kTo];
    step(halfway[y], to);
    JQ_UNROLL for (int x = 0; x < kTo; ++x) put(y, x, to[x]);
  }
}

constexpr auto kOfInputs = [](const U16* d, U16* terms) JQ_INLINE_LAMBDA {
  terms[0] = d[0] - d[2], terms[1] = d[1] + d[2], terms[2] = d[2] - d[1], terms[3] = d[1] - d[3];
};
constexpr auto kOfFilters = [](const U16* g, U16* terms) JQ_INLINE_LAMBDA {
  const U16 ends = g[0] + g[2];
  terms[0] = g[0] + g[0], terms[1] = ends + g[1], terms[2] = ends - g[1], terms[3] = g[2] + g[2];
};
constexpr auto kOfSums = [](const U32* m, U32* results) JQ_INLINE_LAMBDA {
  results[0] = m[0] + m[1] + m[2], results[1] = m[1] - m[2] - m[3];
};

// Steps from the zero point, so that padding is 0, and so are the channels past the last.
template <class Dot>
void fill_row(const ProductJob& job, const Layout layout, int64_t index) {
  const Inputs& inputs = job.inputs;
  const int64_t tile = job.prepared_rows.begin + index;
  const int64_t* pixels = inputs.pixels + tile * kTerms;
  const uint32_t flip = inputs.format.type == kU8 ? 0x80808080 : 0;
  const uint32_t given = inputs.zero_points ? inputs.zero_points[tile] : 0;
  const auto zero_point = uint16_t(given - (flip & 0x80));
  const U32 byte_numbers = U32(lane_numbers()) * 0x04040404 + 0x03020100;
  for (int64_t first = 0; first < layout.channels; first += kChannelsAtOnce) {
    const auto count = uint8_t(min(layout.channels - first, kChannelsAtOnce));
    U32 exists[Dot::kParts], steps[kTerms][Dot::kParts];
    as_words<Dot>(U32(U8(byte_numbers) < count), exists);
    JQ_UNROLL for (int i = 0; i < kTerms; ++i) {
      const bool is_padding = pixels[i] < 0;
      const int64_t byte = is_padding ? 0 : pixels[i] * layout.channels + first;
      as_words<Dot>(load<U32>(readable_at(inputs.values, byte)) ^ flip, steps[i]);
      JQ_UNROLL for (U32& words : steps[i]) words =
          is_padding ? U32{} : U32(U16(words) - zero_point);
    }
    for (int part = 0; part < Dot::kParts; ++part) {
      uint32_t* words = layout.row(job, index) + first / 2 + part * kLanes;
      transform<4, 4, U16>(
          kOfInputs, [&](int y, int x) JQ_INLINE_LAMBDA { return U16(steps[4 * y + x][part]); },
          [&](int y, int x, U16 term) JQ_INLINE_LAMBDA {
            store(words + (4 * y + x) * layout.term_words, U32(term) & exists[part]);
          });
    }
  }
}

// A panel's terms lie this far apart. It is no power of two, since all are written together.
JQ_INLINE int64_t term_pitch(const Layout& layout) { return (layout.term_words + 1) * kWidth; }

// A lane for each output, and a vector for each quad of channels.
using Quads = U32[kVectors][kLanes];

JQ_INLINE void read_rows(const Codes& codes, int64_t output, int64_t k, Quads& quads) {
  for (int v = 0; v < kVectors; ++v) {
    U32 bytes[kLanes], buffer[kLanes];
    Column column = codes.column(output + v * kLanes, kLanes, k, buffer);
    JQ_UNROLL for (U32& vector : bytes) vector = load<U32>(column.next());
    transpose(bytes);
    JQ_UNROLL for (int i = 0; i < kLanes; ++i) quads[v][i] = bytes[i];
  }
}

JQ_INLINE void read_columns(const Codes& codes, int64_t output, int64_t k, Quads& quads) {
  for (int i = 0; i < kLanes; ++i) {
    U32 bytes[4], buffer[4];
    Column column = codes.column(k + 4 * i, 4, output, buffer);
    JQ_UNROLL for (U32& vector : bytes) vector = load<U32>(column.next());
    stack_rows(bytes);
    JQ_UNROLL for (int v = 0; v < kVectors; ++v) quads[v][i] = bytes[v];
  }
}

template <class Dot>
JQ_NOINLINE void pack(const Codes codes, bool is_kn, const Layout layout, int64_t output,
                      uint32_t* panel) {
  const int64_t pitch = term_pitch(layout);
  for (int64_t first = 0; first < layout.channels; first += kChannelsAtOnce) {
    Quads quads[kTaps];
    for (int tap = 0; tap < kTaps; ++tap) {
      const int64_t k = tap * layout.channels + first;
      is_kn ? read_columns(codes, output, k, quads[tap]) : read_rows(codes, output, k, quads[tap]);
    }
    uint32_t* line = panel + first / 2 * kWidth;
    for (int i = 0; i < kLanes; ++i) {
      JQ_UNROLL for (int part = 0; part < Dot::kParts; ++part) {
        for (int v = 0; v < kVectors; ++v, line += kLanes) {
          // They are signed here, as inputs always are.
          transform<3, 4, U16>(
              kOfFilters,
              [&](int y, int x)
                  JQ_INLINE_LAMBDA { return U16(Dot::inputs(quads[3 * y + x][v][i], part)); },
              [&](int y, int x, U16 term)
                  JQ_INLINE_LAMBDA { store(line + (4 * y + x) * pitch, term); });
        }
      }
    }
  }
}

using Sums = U32[kTerms][kVectors];

template <class Dot, int kRows>
JQ_NOINLINE void sum_terms(const uint32_t* panel, const uint32_t* inputs, const Layout layout,
                           NextPanel& next, Sums* tiles) {
  for (int term = 0; term < kTerms; ++term) {
    next.fetch();
    U32 sums[kRows][kVectors] = {};
    add_by_broadcast<Dot>(panel + term * term_pitch(layout), kWidth,
                          inputs + term * layout.term_words, layout.row_words,
                          ceil_div(layout.channels, 4), sums);
    JQ_UNROLL for (int m = 0; m < kRows; ++m) {
      JQ_UNROLL for (int v = 0; v < kVectors; ++v) tiles[m][term][v] = sums[m][v];
    }
  }
}

// The scales apply as they do after panels, so that the results are the same.
template <class Target>
JQ_INLINE bool write_tile(const ProductJob& job, const Coder& writer, Target type, int64_t tile,
                          Range outputs, const float* scales, const Sums& sums) {
  const float given = job.inputs.scales[tile];
  const bool is_huge = __builtin_fabsf(given) > kHugeScale;
  const float scale = is_huge ? given * (1 / kHugeFactor) : given;
  const float factor = is_huge ? kHugeFactor : 1;
  const int64_t* pixels = job.result_pixels + 4 * tile;
  for (int64_t v = 0, n = outputs.begin; n < outputs.end; ++v, n += kLanes) {
    transform<4, 2, U32>(
        kOfSums, [&](int y, int x) JQ_INLINE_LAMBDA { return sums[4 * y + x][v]; },
        [&](int y, int x, U32 total) JQ_INLINE_LAMBDA {
          const int64_t pixel = pixels[2 * y + x];
          if (pixel < 0) return;
          const F32 result =
              to_float(I32(total) >> 2) * scale * load<F32>(scales + v * kLanes) * factor;
          uint8_t* target = job.output.data + (pixel * job.n + n) * (bits_of(type) / 8);
          write_vector(writer, type, target, result, outputs.end - n);
        });
  }
  return true;
}

template <class Dot>
void multiply(const ProductJob& job, const Task& task, Scratch& scratch) {
  const Layout layout(job);
  const Codes codes(job.weights, task.matrix);
  const Coder writer(job.output.format);
  const int64_t row_blocks = ceil_div(length_of(task.rows), Dot::kMR);
  const float* scales =
      Parameters(job.weights, task.matrix, scratch).by_output({0, 1}, task.outputs).scales;
  static_assert(kTerms * (kMaxChannels / 2 + 1) * kWidth * sizeof(float) <= sizeof scratch.totals);
  auto* panel = reinterpret_cast<uint32_t*>(&scratch.totals);
  for (int64_t n = task.outputs.begin; n < task.outputs.end; n += kWidth, scales += kWidth) {
    const Range outputs = {n, min(n + kWidth, task.outputs.end)};
    pack<Dot>(codes, job.weights.is_kn, layout, n, panel);
    NextPanel next(job, codes, {outputs.end, outputs.end + kWidth}, 0, kTerms * row_blocks);
    for (int64_t first = task.rows.begin; first < task.rows.end; first += Dot::kMR) {
      const int64_t count = min<int64_t>(task.rows.end - first, Dot::kMR);
      Sums tiles[Dot::kMR];
      with_count<Dot::kMR>(count, [&](auto rows) {
        sum_terms<Dot, rows>(panel, layout.row(job, first - job.prepared_rows.begin), layout, next,
                             tiles);
      });
      for (int64_t m = 0; m < count; ++m) {
        const auto as = [&](auto type) {
          return write_tile(job, writer, type, first + m, outputs, scales, tiles[m]);
        };
        if (!if_hot<kF32>(job.output.format.type, as)) as(job.output.format.type);
      }
    }
  }
}

}  // namespace

bool supports_winograd(const ProductJob& job) {
  const int64_t channels = Layout(job).channels;
  return kIsFaster && job.weights.format.type == kS8 && !is_present(job.weights.zero_point) &&
         is_one_block(job) && channels <= kMaxChannels;
}

Schedule schedule_winograd(const ProductJob& job) {
  return {Loop::kWinograd, job.k, job.k, Layout(job).row_words * int64_t(sizeof(uint32_t)), job.k};
}

void prepare_winograd(const ProductJob& job, Range rows) {
  for (int64_t row = rows.begin; kIsFaster && row < rows.end; ++row)
    fill_row<WideDot>(job, Layout(job), row);
}

void multiply_winograd(const ProductJob& job, const Task& task, Scratch& scratch) {
  if (kIsFaster) multiply<WideDot>(job, task, scratch);
}

}  // namespace jaxquant::JQ_BUILD
