// Bytes times bytes, where no scale changes along K. Nothing then interrupts a sum, so a tile stays
// in registers through a deep panel, which it streams from the second-level cache. The inputs are
// not packed: a convolution's are read from its images. With the names of integers.h,
//
//   sum (x - zx)(w - zw) = sum x u - (bias + zw) sum (x - zx) - zx sum u

#include "kernels/products/integers.h"

namespace jaxquant::JQ_BUILD {
namespace {

using Dot = WideDot;

constexpr int64_t kPanelBytes = 1 << 17;
// The next weights are prefetched after so much of K.
constexpr int64_t kPiece = 128;
// Shorter runs are mostly set-up.
constexpr int64_t kFewestChannels = 16;

int64_t panel_width(const ProductJob& job) {
  return job.weights.is_kn ? kPanelLength : kMicropanelWidth;
}

// Adds a tile's sums over `k` to its totals, which begin at 0 where K does.
template <int kRows>
JQ_NOINLINE void add_tile(const uint32_t* weights, const uint8_t* rows, int64_t row_bytes,
                          int64_t run_length, Range k, NextPanel& next, float* totals) {
  U32 sums[kRows][Dot::kNRVectors];
  const auto for_each_sum = [&](auto body) JQ_INLINE_LAMBDA {
    JQ_UNROLL for (int m = 0; m < kRows; ++m) {
      JQ_UNROLL for (int v = 0; v < Dot::kNRVectors; ++v)
          body(sums[m][v], totals + m * kMicropanelWidth + v * kLanes);
    }
  };
  for_each_sum([&](U32& sum, float* at)
                   JQ_INLINE_LAMBDA { sum = k.begin ? load<U32>(at) : U32{}; });
  int64_t run = k.begin ? quotient(k.begin, run_length) : 0, offset = k.begin - run * run_length;
  for (int64_t left = ceil_to(length_of(k), 4); left > 0;) {
    const int64_t length = min(min(left, kPiece), run_length - offset), end = offset + length;
    const uint8_t* inputs[kRows];
    JQ_UNROLL for (int m = 0; m < kRows; ++m) inputs[m] =
        load<const uint8_t*>(rows + m * row_bytes + run * sizeof(uint8_t*));
    next.fetch();
    _Pragma("GCC unroll 1") do {
      U32 w[Dot::kNRVectors];
      JQ_UNROLL for (int v = 0; v < Dot::kNRVectors; ++v) w[v] = load<U32>(weights + v * kLanes);
      JQ_UNROLL for (int m = 0; m < kRows; ++m) {
        const U32 x = splat(load<uint32_t>(inputs[m] + offset));
        JQ_UNROLL for (int v = 0; v < Dot::kNRVectors; ++v) sums[m][v] =
            Dot::add(sums[m][v], w[v], x);
      }
      weights += kMicropanelWidth, offset += 4;
    }
    while (offset < end);
    left -= length;
    if (offset == run_length) ++run, offset = 0;
  }
  for_each_sum([&](U32& sum, float* at) JQ_INLINE_LAMBDA { store(at, sum); });
}

// What turns the totals of a panel's outputs into results.
struct Columns {
  Range outputs;
  const float* scales;                                              // Null for int32 results.
  alignas(U32) uint32_t origins[kPanelLength], sums[kPanelLength];  // bias + zw, and sum u.

  void add_weights(const Panel& panel) {
    for (int64_t n = 0; n < length_of(outputs); n += Dot::kNRVectors * kLanes) {
      U32 some[Dot::kNRVectors];
      JQ_UNROLL for (int v = 0; v < Dot::kNRVectors; ++v) some[v] =
          load<U32>(sums + n + v * kLanes);
      const uint32_t* line = panel.at(0, n);
      for (int64_t k = 0; k < length_of(panel.k); k += 4, line += kMicropanelWidth) {
        JQ_UNROLL for (int v = 0; v < Dot::kNRVectors; ++v) some[v] =
            Dot::add(some[v], load<U32>(line + v * kLanes), splat(0x01010101u));
      }
      JQ_UNROLL for (int v = 0; v < Dot::kNRVectors; ++v) store(sums + n + v * kLanes, some[v]);
    }
  }
};

// A run's last quad may reach into the next row of inputs.
void clear_past_end(const Panel& panel) {
  const int64_t line = length_of(panel.k) / 4, rest = length_of(panel.k) % 4;
  for (int64_t n = 0; rest && n < length_of(panel.outputs); n += kLanes)
    store(panel.at(line, n), load<U32>(panel.at(line, n)) & ~0u >> 8 * (4 - rest));
}

// `outputs` count from the panel's first.
template <class Target>
JQ_NOINLINE bool write_tile(const ProductJob& job, const Coder& writer, Target type,
                            const IntegerInputs& prepared, const Columns& columns,
                            const float* totals, Range rows, Range outputs) {
  const IntegerInputs inputs = prepared;
  const int64_t width = bits_of(type) / 8, stride = job.n * width;
  const int64_t first = rows.begin - job.prepared_rows.begin, count = length_of(rows);
  uint8_t* top = job.output.data + rows.begin * stride + columns.outputs.begin * width;
  for (int64_t n = outputs.begin; n < outputs.end; n += kLanes, totals += kLanes) {
    const U32 origins = load<U32>(columns.origins + n), sums = load<U32>(columns.sums + n);
    const F32 scales = type == kS32 ? F32{} : load<F32>(columns.scales + n);
    uint8_t* results = top + n * width;
    for (int64_t m = 0; m < count; ++m, results += stride) {
      const IntegerInputs::Header& x = inputs.header(first + m);
      const U32 total =
          load<U32>(totals + m * kMicropanelWidth) - origins * x.sum - sums * x.zero_point;
      const F32 result =
          type == kS32 ? F32(total) : to_float(I32(total)) * x.first_scale * scales * x.factor;
      prefetch(results, 2 * Dot::kMR * stride);
      write_vector(writer, type, results, result, outputs.end - n);
    }
  }
  return true;
}

void multiply(const ProductJob& job, const Task& task, Scratch& scratch) {
  const ByteDecoder decoder(job);
  const IntegerInputs inputs(job);
  const Codes codes(job.weights, task.matrix);
  const Coder writer(job.output.format);
  const Totals totals = {scratch.totals[0], length_of(task.rows)};
  const Runs runs(job);
  const int64_t depth = job.schedule.kc, width = panel_width(job);
  const int64_t shift = job.weights.is_kn ? 0 : length_of(task.outputs);
  const int64_t tiles =
      ceil_div(totals.rows, Dot::kMR) * ceil_div(length_of(task.outputs), Dot::kNRVectors * kLanes);
  NextPanel next(job, codes, {task.outputs.begin + shift, task.outputs.end + shift}, depth,
                 tiles * runs.count * ceil_div(runs.length, kPiece));

  Parameters parameters(job.weights, task.matrix, scratch);
  for (int64_t output = task.outputs.begin; output < task.outputs.end; output += width) {
    Columns columns;
    columns.outputs = {output, min(output + width, task.outputs.end)};
    const int64_t count = length_of(columns.outputs);
    const Staged staged = parameters.by_output({0, 1}, columns.outputs);
    columns.scales = staged.scales;
    std::memset(columns.sums, 0, width * sizeof(uint32_t));
    for (int64_t n = 0; n < count; n += kLanes) {
      const I32 zero_point = staged.zero_points ? to_int(load<F32>(staged.zero_points + n)) : I32{};
      store(columns.origins + n, U32(zero_point) + uint32_t(decoder.mapping.bias));
    }

    for (int64_t k = 0; k < job.k; k += depth) {
      const Panel panel = {
          {k, min(k + depth, job.k)}, columns.outputs, scratch.panel, depth / 4 * kMicropanelWidth};
      pack_wide(decoder, codes, job.weights.is_kn, panel);
      clear_past_end(panel);
      if (inputs_have_zero_points(job)) columns.add_weights(panel);
      for (int64_t first = 0; first < count; first += kMicropanelWidth) {
        const Range outputs = {first, min(first + kMicropanelWidth, count)};
        for (int64_t row = 0; row < totals.rows; row += Dot::kMR) {
          const int64_t top = task.rows.begin + row;
          const Range rows = {top, min(top + Dot::kMR, task.rows.end)};
          const uint8_t* prepared = inputs.steps(top - job.prepared_rows.begin);
          // A whole sum needs no more than one tile of totals, which then stays in the cache.
          float* tile = totals.at(depth < job.k ? row : 0, first);
          with_count<Dot::kMR>(length_of(rows), [&](auto height) JQ_INLINE_LAMBDA {
            for (int64_t n = first; n < outputs.end; n += Dot::kNRVectors * kLanes)
              add_tile<height>(panel.at(0, n), prepared, inputs.step_bytes(), runs.length, panel.k,
                               next, tile + (n - first));
          });
          // At once, so that the stores wait for memory while the next tile is summed.
          const auto write = [&](auto type) JQ_INLINE_LAMBDA {
            return write_tile(job, writer, type, inputs, columns, tile, rows, outputs);
          };
          if (panel.k.end == job.k && !if_hot<kF32>(job.output.format.type, write))
            write(job.output.format.type);
        }
      }
    }
  }
}

}  // namespace

bool supports_direct(const ProductJob& job) {
  return kHasDirectLoop && bits_of(job.weights.format.type) == 8 && is_one_block(job);
}

bool supports_pixels(const ProductJob& job) {
  const int64_t channels = job.inputs.channels;
  return supports_direct(job) && job.inputs.format.type == kS8 && channels % 4 == 0 &&
         channels >= kFewestChannels;
}

Schedule schedule_direct(const ProductJob& job) {
  static_assert(kPanelBytes <= sizeof(Scratch::panel));
  const int64_t panels = ceil_div(job.k, kPanelBytes / panel_width(job));
  const int64_t depth = ceil_to(ceil_div(job.k, panels), kMaxVectorBytes);
  return {Loop::kDirect, depth, depth, IntegerInputs::header_bytes(job) + Runs(job).row_bytes(),
          job.k};
}

void multiply_direct(const ProductJob& job, const Task& task, Scratch& scratch) {
  if (kHasDirectLoop) multiply(job, task, scratch);
}

}  // namespace jaxquant::JQ_BUILD
