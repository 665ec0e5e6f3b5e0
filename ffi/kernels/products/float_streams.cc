// A few rows of float inputs, times weights that are decoded in registers.

#include "kernels/products/floats.h"

namespace jaxquant::JQ_BUILD {
namespace {

template <class Levels>
struct RowStream {
  using Sum = F32;
  using Step = FloatStep<Levels::kRun>;
  static constexpr int kCodes = Levels::kCodes, kBytes = Levels::kBytes;

  Levels levels;

  JQ_INLINE void add(F32 (&totals)[kStreams], const Loads& loads, const Step& step) const {
    JQ_UNROLL for (int s = 0; s < kStreams; ++s) {
      const U32 words = levels.words(loads.codes(s));
      const F32 origin = levels.origin(
          loads.to_zero_points ? pick(loads.scales[s] + loads.to_zero_points, step.blocks) : F32{});
      F32 sum = levels.level(words, 0, origin) * step.x[0];
      JQ_UNROLL for (int i = 1; i < Levels::kRun; ++i) {
        sum = multiply_add(levels.level(words, i, origin), step.x[i], sum);
      }
      totals[s] = multiply_add(sum, pick(loads.scales[s], step.blocks), totals[s]);
    }
  }
};

// Some rows of (K, N) weights, within one slice. Lanes run along N.
struct Pass {
  Range k, outputs;
  Staged staged;
  const float* inputs;
};

// With kTall the rows share their parameters, which are staged by output and scale the sums.
// Otherwise each row has its own, which are staged by block and scale its input.
template <bool kTall, class Levels>
JQ_NOINLINE void add_pass(const Levels& shared, const Weights& weights, Codes codes, Pass pass,
                          Totals totals, int64_t row) {
  constexpr int kRun = Levels::kRun;
  const Levels levels = shared;
  const Staged staged = pass.staged;
  const int64_t depth = length_of(pass.k);
  const Range bytes = Levels::bytes_of(pass.outputs);
  Sweep next_pass = codes.sweep(pass.k.end, bytes);
  BlockCursor cursor(pass.outputs, weights.column_block, kRun);
  for (int64_t n = 0; n < length_of(pass.outputs); n += Levels::kCodes) {
    F32 sums[kRun] = {}, origins[kRun] = {};
    if (kTall && staged.zero_points) {
      JQ_UNROLL for (int i = 0; i < kRun; ++i) origins[i] =
          load<F32>(staged.zero_points + n + i * kLanes);
      deinterleave(origins);
    }
    JQ_UNROLL for (F32& origin : origins) origin = levels.origin(origin);
    const I32 blocks = kTall ? I32{} : cursor.next();
    U32 spare[kStreamedRows];
    Column column = codes.column(pass.k.begin, depth, bytes.begin + n * Levels::kBits / 8, spare);
    for (int64_t k = 0; k < depth; ++k) {
      next_pass.fetch(Levels::kBytes);
      const U32 words = levels.words(column.next());
      F32 x = splat(pass.inputs[k]);
      if (!kTall) x *= pick(staged.scales + k * staged.stride, blocks);
      if (!kTall && staged.zero_points)
        origins[0] = levels.origin(pick(staged.zero_points + k * staged.stride, blocks));
      JQ_UNROLL for (int i = 0; i < kRun; ++i) {
        sums[i] = multiply_add(levels.level(words, i, origins[kTall ? i : 0]), x, sums[i]);
      }
    }
    interleave(sums);
    JQ_UNROLL for (int i = 0; i < kRun; ++i) {
      const int64_t output = n + i * kLanes;
      if (output >= length_of(pass.outputs)) break;
      float* total = totals.at(row, output);
      store(total, kTall
                       ? multiply_add(sums[i], load<F32>(staged.scales + output), load<F32>(total))
                       : sums[i] + load<F32>(total));
    }
  }
}

}  // namespace

void stream_float_rows(const ProductJob& job, const Task& task, Scratch& scratch, Totals totals) {
  const FloatInputs inputs(job);
  with_quick_levels(job.weights.format, is_present(job.weights.zero_point), [&](auto levels) {
    stream_rows(job, task, RowStream<decltype(levels)>{levels},
                inputs.steps(task.rows.begin - job.prepared_rows.begin), inputs.step_bytes(),
                scratch, totals);
  });
}

void stream_float_columns(const ProductJob& job, const Task& task, Range part, Scratch& scratch,
                          Totals totals) {
  const Weights& weights = job.weights;
  const FloatInputs inputs(job);
  const Codes codes(weights, task.matrix);
  Parameters parameters(weights, task.matrix, scratch);
  const bool is_tall = has_tall_blocks(weights);
  const Range column_blocks = blocks_of(task.outputs, weights.column_block);
  Pass pass = {{}, task.outputs, {}, nullptr};
  for (int64_t k = part.begin, block_end = 0; k < part.end; k = pass.k.end) {
    pass.k = {k, min(ceil_to(k + 1, kStreamedRows), part.end)};
    if (is_tall) {
      if (k >= block_end) {
        const Range block = blocks_of({k, k + 1}, weights.row_block);
        pass.staged = parameters.by_output(block, task.outputs);
        block_end = block.end * weights.row_block;
      }
      pass.k.end = min(pass.k.end, block_end);
    } else {
      pass.staged = parameters.by_row(k, 1, length_of(pass.k), column_blocks);
    }
    for (int64_t row = 0; row < totals.rows; ++row) {
      pass.inputs = inputs.at(task.rows.begin - job.prepared_rows.begin + row, k);
      with_quick_levels(weights.format, is_present(weights.zero_point), [&](const auto& levels) {
        is_tall ? add_pass<true>(levels, weights, codes, pass, totals, row)
                : add_pass<false>(levels, weights, codes, pass, totals, row);
      });
    }
  }
}

}  // namespace jaxquant::JQ_BUILD
