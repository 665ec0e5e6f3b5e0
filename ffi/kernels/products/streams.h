// The loop for a row of inputs and (N, K) weights, as in decoding a token. Each weight is used
// once, so it goes from memory to a register. Lanes run along K, and are added up at the end of a
// row.
#pragma once

#include "kernels/products/driver.h"

namespace jaxquant::JQ_BUILD {

constexpr int64_t kMostStreamedInputs = 2;  // With more rows, panels pay.
constexpr int64_t kStagedRows = 16;

// Whether each lane's run of codes lies within one block.
JQ_INLINE bool runs_fit_blocks(const Weights& weights, int run) {
  return weights.column_block == weights.columns || weights.column_block % run == 0;
}

JQ_INLINE bool can_stream_rows(const ProductJob& job, int run) {
  const Weights& weights = job.weights;
  return job.m <= kMostStreamedInputs && !weights.sums_rows && runs_fit_blocks(weights, run) &&
         weights.columns <= kStaged / kStagedRows * weights.column_block;
}

// Which block each lane of one load lies in.
struct LaneBlocks {
  I32 from_first;
  int64_t first;

  JQ_INLINE F32 pick(const float* per_block) const {
    return permute(load<F32>(per_block + first), from_first);
  }
};

// Gives those of one load after another. Lanes past the end stay in the last block.
class BlockCursor {
 public:
  JQ_INLINE BlockCursor(Range codes, int64_t block, int run)
      : at_(codes.begin),
        end_(codes.end),
        block_(block),
        run_(run),
        block_end_((quotient(at_, block) + 1) * block) {}

  JQ_INLINE LaneBlocks next() {
    const I32 starts = lane_numbers() * run_;
    LaneBlocks blocks = {I32{}, index_};
    const int64_t load_end = min(at_ + run_ * kLanes, end_);
    for (; block_end_ < load_end; block_end_ += block_, ++index_)
      blocks.from_first -= starts >= int32_t(block_end_ - at_);
    if (block_end_ == load_end) block_end_ += block_, ++index_;
    at_ = load_end;
    return blocks;
  }

 private:
  int64_t at_, end_, block_;
  int32_t run_;
  int64_t block_end_, index_ = 0;
};

// `Stream::add(total, codes, step, scales, zero_points)` adds one load of a row of weights. Its
// `step` holds the inputs for that load. Each input row has `row_bytes` of those, from `steps` on.
template <class Stream>
JQ_NOINLINE void stream_rows(const ProductJob& job, const Task& task, const Stream& shared,
                             const uint8_t* steps, int64_t row_bytes, Scratch& scratch,
                             Totals totals) {
  using Sum = typename Stream::Sum;
  constexpr int kAtOnce = 4;
  const Stream stream = shared;
  const Codes codes(job.weights, task.matrix);
  Parameters parameters(job.weights, task.matrix, scratch);
  const Range blocks = blocks_of({0, job.k}, job.weights.column_block);
  const int64_t loads = ceil_div(job.k, Stream::kCodes), stride = job.weights.row_stride;
  // Rows that follow each other are fetched as one stream, at the pace that they are read.
  const bool is_one_stream = stride <= loads * Stream::kBytes;
  const int64_t ahead =
      is_one_stream ? max(kStreamAhead, kAtOnce * stride) : 2 * kStagedRows * stride;
  const int64_t ahead_by_row = is_one_stream ? Stream::kBytes : stride;
  const int64_t ahead_by_load = is_one_stream ? kAtOnce * Stream::kBytes : Stream::kBytes;

  for (int64_t first = task.outputs.begin; first < task.outputs.end; first += kStagedRows) {
    const int64_t count = min(kStagedRows, task.outputs.end - first);
    const Staged staged = parameters.by_row(first, 1, count, blocks);
    for (int64_t row = 0; row < totals.rows; ++row) {
      const auto* inputs = reinterpret_cast<const typename Stream::Step*>(steps + row * row_bytes);
      Sum sums[kStagedRows / kLanes][kLanes];
      for (int64_t n = 0; n < kStagedRows; n += kAtOnce) {
        Sum sum[kAtOnce] = {};
        int64_t starts[kAtOnce];
        JQ_UNROLL for (int i = 0; i < kAtOnce; ++i) starts[i] = codes.start_of(first + n + i);
        for (int64_t load = 0; load < loads && n < count; ++load) {
          JQ_UNROLL for (int i = 0; i < kAtOnce; ++i) {
            prefetch(job.weights.codes.data,
                     starts[0] + ahead + load * ahead_by_load + i * ahead_by_row);
            sum[i] = stream.add(sum[i], codes.at(starts[i] + load * Stream::kBytes), inputs[load],
                                staged, (n + i) * staged.stride);
          }
        }
        JQ_UNROLL for (int i = 0; i < kAtOnce; ++i) sums[n / kLanes][n % kLanes + i] = sum[i];
      }
      for (int64_t n = 0; n < kStagedRows; n += kLanes) {
        store(totals.at(row, first - task.outputs.begin + n),
              reduce_each(sums[n / kLanes], [](Sum a, Sum b) { return a + b; }));
      }
    }
  }
}

}  // namespace jaxquant::JQ_BUILD
