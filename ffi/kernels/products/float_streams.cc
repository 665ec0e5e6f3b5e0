// A few rows of float inputs, times weights that are decoded in registers. Decoding is most of the
// work, so up to four rows share it.

#include "kernels/products/floats.h"

namespace jaxquant::JQ_BUILD {
namespace {

template <class Levels, int kInputRows>
struct RowStream {
  using Sum = F32;
  using Step = FloatStep<Levels::kRun>;
  static constexpr int kCodes = Levels::kCodes, kBytes = Levels::kBytes;
  static constexpr int kInputs = kInputRows, kStreams = kStreamedSums / kInputs;

  Levels levels;

  JQ_INLINE void add(F32 (&totals)[kStreams][kInputs], const Loads<kStreams>& loads,
                     const Step* const (&steps)[kInputs]) const {
    const I32& blocks = steps[0]->blocks;
    JQ_UNROLL for (int s = 0; s < kStreams; ++s) {
      const auto words = levels.words(loads.codes(s));
      const F32 origin = levels.origin(
          loads.to_zero_points ? gather_adjacent(loads.scales[s] + loads.to_zero_points, blocks)
                               : F32{});
      F32 sums[kInputs];
      JQ_UNROLL for (int i = 0; i < Levels::kRun; ++i) {
        const F32 level = levels.level(words, i, origin);
        JQ_UNROLL for (int m = 0; m < kInputs; ++m) {
          sums[m] = i ? multiply_add(level, steps[m]->x[i], sums[m]) : level * steps[m]->x[i];
        }
      }
      const F32 scale = gather_adjacent(loads.scales[s], blocks);
      JQ_UNROLL for (int m = 0; m < kInputs; ++m) {
        totals[s][m] = multiply_add(sums[m], scale, totals[s][m]);
      }
    }
  }
};

// Some rows of (K, N) weights, within one KC, and some rows of inputs. Lanes run along N.
struct Pass {
  Range k, outputs, rows;
  Staged staged;
  const float* inputs[kStreamedSums];
};

// With kTall the rows share their parameters, which are staged by output and scale the sums.
// Otherwise each row has its own, which are staged by block.
template <bool kTall, int kInputs, class Levels>
JQ_NOINLINE void add_pass(const Levels& shared, const Weights& weights, Codes codes, Pass pass,
                          Totals totals) {
  // There are registers for the sums of so many codes of each run.
  constexpr int kRun = Levels::kRun, kRoom = kRegisters / 2 / kInputs;
  constexpr int kAtOnce = kInputs == 1 || kRun < kRoom ? kRun : kRoom;
  const Levels levels = shared;
  const Staged staged = pass.staged;
  const int64_t depth = length_of(pass.k), outputs = length_of(pass.outputs);
  const Range bytes = Levels::bytes_of(pass.outputs);
  RowPrefetcher next_pass = codes.prefetcher(pass.k.end, bytes);
  BlockCursor cursor(pass.outputs, weights.column_block, kRun);
  for (int64_t n = 0; n < outputs; n += Levels::kCodes) {
    F32 results[kInputs][kRun], origins[kRun] = {};
    if (kTall && staged.zero_points) {
      std::memcpy(origins, staged.zero_points + n, sizeof origins);
      deinterleave(origins);
    }
    JQ_UNROLL for (F32& origin : origins) origin = levels.origin(origin);
    const I32 blocks = kTall ? I32{} : cursor.next();
    U32 buffer[kStreamedRows];
    const Column top =
        codes.column(pass.k.begin, depth, bytes.begin + n * Levels::kBits / 8, buffer);

    JQ_UNROLL for (int first = 0; first < kRun; first += kAtOnce) {
      F32 sums[kInputs][kAtOnce] = {};
      Column column = top;
      for (int64_t k = 0; k < depth; ++k) {
        if (first == 0) next_pass.fetch(Levels::kBytes);
        const auto words = levels.words(column.next());
        const F32 scale =
            kTall ? F32{} : gather_adjacent(staged.scales + k * staged.stride, blocks);
        if (!kTall && staged.zero_points)
          origins[0] =
              levels.origin(gather_adjacent(staged.zero_points + k * staged.stride, blocks));
        JQ_UNROLL for (int m = 0; m < kInputs; ++m) {
          const F32 x = kTall ? splat(pass.inputs[m][k]) : pass.inputs[m][k] * scale;
          JQ_UNROLL for (int i = 0; i < kAtOnce; ++i) {
            const F32 level = levels.level(words, first + i, origins[kTall ? first + i : 0]);
            sums[m][i] = multiply_add(level, x, sums[m][i]);
          }
        }
      }
      JQ_UNROLL for (int m = 0; m < kInputs; ++m) {
        JQ_UNROLL for (int i = 0; i < kAtOnce; ++i) results[m][first + i] = sums[m][i];
      }
    }

    for (int m = 0; m < kInputs && m < length_of(pass.rows); ++m) {
      interleave(results[m]);
      JQ_UNROLL for (int i = 0; i < kRun; ++i) {
        const int64_t output = n + i * kLanes;
        if (output >= outputs) break;
        float* total = totals.at(pass.rows.begin + m, output);
        const F32 scale = kTall ? load<F32>(staged.scales + output) : splat(1.0f);
        store(total, multiply_add(results[m][i], scale, load<F32>(total)));
      }
    }
  }
}

// Calls `body(levels, inputs)`, with the number of input rows that are taken at once.
template <class Body>
JQ_INLINE void dispatch(const ProductJob& job, Body body) {
  with_fast_levels(job.weights.format, is_present(job.weights.zero_point), [&](auto levels) {
    if constexpr (shares_decoding(decltype(levels)::kBits)) {
      if (job.m > 2) return body(levels, Known<kStreamedSums>{});
      if (job.m == 2) return body(levels, Known<2>{});
    }
    body(levels, Known<1>{});
  });
}

}  // namespace

void stream_float_rows(const ProductJob& job, const Task& task, Scratch& scratch, Totals totals) {
  const FloatInputs inputs(job);
  dispatch(job, [&](auto levels, auto at_once) {
    stream_rows(job, task, RowStream<decltype(levels), at_once>{levels},
                inputs.steps(task.rows.begin - job.prepared_rows.begin), inputs.step_bytes(),
                scratch, totals);
  });
  add_offsets(job, task, {0, job.k}, scratch, totals);
}

void stream_float_columns(const ProductJob& job, const Task& task, Range part, Scratch& scratch,
                          Totals totals) {
  const Weights& weights = job.weights;
  const FloatInputs inputs(job);
  const Codes codes(weights, task.matrix);
  Parameters parameters(weights, task.matrix, scratch);
  const bool is_tall = has_tall_blocks(weights);
  const Range column_blocks = blocks_of(task.outputs, weights.column_block);
  const int64_t first_row = task.rows.begin - job.prepared_rows.begin;
  dispatch(job, [&](const auto& levels, auto at_once) {
    Pass pass = {{}, task.outputs, {}, {}, {}};
    for (int64_t k = part.begin, block_end = 0; k < part.end; k = pass.k.end) {
      pass.k = {k, min(ceil_to(k + 1, kStreamedRows), part.end)};
      if (!is_tall) {
        pass.staged = parameters.by_row(k, 1, length_of(pass.k), column_blocks);
      } else {
        if (k >= block_end) {
          const Range block = blocks_of({k, k + 1}, weights.row_block);
          pass.staged = parameters.by_output(block, task.outputs);
          block_end = block.end * weights.row_block;
        }
        pass.k.end = min(pass.k.end, block_end);
      }
      for (int64_t row = 0; row < totals.rows; row += at_once) {
        pass.rows = {row, min(row + at_once, totals.rows)};
        for (int m = 0; m < at_once; ++m)
          pass.inputs[m] = inputs.at(first_row + min(row + m, totals.rows - 1), k);
        is_tall ? add_pass<true, at_once>(levels, weights, codes, pass, totals)
                : add_pass<false, at_once>(levels, weights, codes, pass, totals);
      }
    }
  });
  add_offsets(job, task, part, scratch, totals);
}

}  // namespace jaxquant::JQ_BUILD
