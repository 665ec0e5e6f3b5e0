// What the matrix-vector products share, which serve a few rows of inputs, as in decoding a token.
// Packing a weight would cost more than using it, so weights *stream* from memory to registers.
// With (N, K) weights, lanes run along K, and are added up at the end of a row.
#pragma once

#include "kernels/products/driver.h"

namespace jaxquant::JQ_BUILD {

// The number of accumulators. For one row of inputs they take rows of weights that lie far apart,
// since memory serves several streams faster than one.
constexpr int kStreamedSums = 4;

// Whether each lane's run of codes lies within one block.
JQ_INLINE bool runs_fit_blocks(const Weights& weights, int run) {
  return weights.column_block == weights.columns || weights.column_block % run == 0;
}

JQ_INLINE bool can_stream_rows(const Weights& weights, int run) {
  return !weights.is_kn && runs_fit_blocks(weights, run) &&
         weights.columns <= kStaged / kStreamedSums * weights.column_block;
}

// Threads that take the same rows of (K, N) weights, a piece of each, are no faster than one. So
// K is cut into parts. Their number does not depend on the threads, and so nor do the sums.
JQ_INLINE int64_t part_for(const ProductJob& job, int64_t segment) {
  constexpr int64_t kMaxParts = 8, kMinPart = 256, kMinWeights = 1 << 16;
  if (job.output.size > job.m * job.n) return job.k;
  int64_t parts = kMaxParts;
  while (parts > 1 && (job.k < parts * kMinPart || job.k * job.n < parts * kMinWeights)) parts /= 2;
  return min(ceil_to(ceil_div(job.k, parts), segment), job.k);
}

JQ_INLINE Range range_of_part(const ProductJob& job, int64_t part) {
  return {part * job.schedule.part, min((part + 1) * job.schedule.part, job.k)};
}

JQ_INLINE float* totals_of_part(const ProductJob& job, const Task& task, int64_t part) {
  const int64_t output = part * ceil_to(job.n, kMicropanelWidth) + task.outputs.begin;
  return job.partial_totals + output * length_of(task.rows);
}

template <class Sum>
void add_parts(const ProductJob& job, const Task& task, Totals totals) {
  const int64_t count = totals.rows * ceil_to(length_of(task.outputs), kMicropanelWidth);
  for (int64_t part = 0; part * job.schedule.part < job.k; ++part) {
    const float* partial = totals_of_part(job, task, part);
    for (int64_t i = 0; i < count; i += kLanes)
      store(totals.data + i, load<Sum>(totals.data + i) + load<Sum>(partial + i));
  }
}

// Says which block each lane lies in, for one load after another. Lanes past the end stay in the
// last block.
class BlockCursor {
 public:
  JQ_INLINE BlockCursor(Range codes, int64_t block, int run)
      : at_(codes.begin),
        end_(codes.end),
        block_(block),
        run_(run),
        block_end_((quotient(at_, block) + 1) * block) {}

  JQ_INLINE I32 next() {
    const I32 starts = lane_numbers() * run_;
    I32 blocks = splat(index_);
    const int64_t load_end = min(at_ + run_ * kLanes, end_);
    for (; block_end_ < load_end; block_end_ += block_, ++index_)
      blocks -= starts >= int32_t(block_end_ - at_);
    if (block_end_ == load_end) block_end_ += block_, ++index_;
    at_ = load_end;
    return blocks;
  }

 private:
  int64_t at_, end_, block_;
  int32_t run_;
  int64_t block_end_;
  int32_t index_ = 0;
};

// One load of each stream, and where its row's parameters are staged.
template <int kStreams>
struct Loads {
  const uint8_t* rows[kStreams];
  const float* scales[kStreams];
  int64_t to_zero_points;  // From a scale. 0 if there are none.
  int64_t byte;

  JQ_INLINE const uint8_t* codes(int stream) const { return rows[stream] + byte; }
};

// Totals from `first` on become the sums of the lanes of `count` vectors.
template <class Sum>
JQ_NOINLINE void add_lanes(Sum* sums, int64_t count, Totals totals, int64_t row, int64_t first) {
  for (uint64_t n = count; n % kLanes; ++n) sums[n] = Sum{};
  for (int64_t n = 0; n < count; n += kLanes) {
    Sum some[kLanes];
    JQ_UNROLL for (int i = 0; i < kLanes; ++i) some[i] = sums[n + i];
    const Sum results = reduce_each(some, [](Sum a, Sum b) { return a + b; });
    float* target = totals.at(row, first + n);
    count - n >= kLanes ? store(target, results)
                        : void(std::memcpy(target, &results, (count - n) * sizeof(float)));
  }
}

// `Stream::add(totals, loads, steps)` adds one load of each of kStreams rows of weights. Its
// `steps` hold that load's part of kInputs rows of inputs. Each has `row_bytes` of those, from
// `steps` on.
template <class Stream>
JQ_NOINLINE void stream_rows(const ProductJob& job, const Task& task, const Stream& shared,
                             const uint8_t* steps, int64_t row_bytes, Scratch& scratch,
                             Totals totals) {
  using Sum = typename Stream::Sum;
  using Step = typename Stream::Step;
  constexpr int kStreams = Stream::kStreams, kInputs = Stream::kInputs;
  const Stream stream = shared;
  const Codes codes(job.weights, task.matrix);
  Parameters parameters(job.weights, task.matrix, scratch);
  const Range blocks = blocks_of({0, job.k}, job.weights.column_block);
  const int64_t steps_in_row = ceil_div(job.k, Stream::kCodes), stride = job.weights.row_stride;
  const int64_t rows_ahead = quotient(kStreamAhead - 1, steps_in_row * Stream::kBytes) + 1;
  const uint8_t* data = job.weights.codes.data;
  int64_t most = kMaxStreamedOutputs;
  while (most * length_of(blocks) > kStaged) most /= 2;

  for (int64_t first = task.outputs.begin; first < task.outputs.end; first += most) {
    const int64_t count = min(most, task.outputs.end - first), apart = ceil_div(count, kStreams);
    // Each stream takes `apart` rows. Where those do not divide evenly, the last ones overlap.
    int64_t tops[kStreams], starts[kStreams];
    JQ_UNROLL for (int s = 0; s < kStreams; ++s) {
      tops[s] = min(s * apart, count - apart), starts[s] = codes.start_of(first + tops[s]);
    }
    for (int64_t byte = 0; byte < kStreamAhead / 4; byte += 64) {
      JQ_UNROLL for (const int64_t start : starts) prefetch(data, start + byte);
    }
    const Staged staged = parameters.by_row(first, 1, count, blocks);
    const float* scales = staged.scales ? staged.scales : scratch.grids[0];
    // Rows that begin less far than this past the last stream's first can be read in place.
    const int64_t room =
        codes.room_after(starts[kStreams - 1] + (steps_in_row - 1) * Stream::kBytes);

    for (int64_t row = 0; row < totals.rows; row += kInputs) {
      Sum sums[kInputs][kMaxStreamedOutputs];
      Loads<kStreams> loads = {{}, {}, staged.zero_points ? staged.zero_points - scales : 0, 0};
      JQ_UNROLL for (int s = 0; s < kStreams; ++s) loads.scales[s] =
          scales + tops[s] * staged.stride;
      for (int64_t n = 0, offset = 0; n < apart; ++n, offset += stride) {
        // At its end, each stream goes on among the rows that are staged next.
        const int64_t ahead = (rows_ahead + (n + rows_ahead < apart ? 0 : count - apart)) * stride;
        const Step* inputs[kInputs];
        JQ_UNROLL for (int m = 0; m < kInputs; ++m) {
          inputs[m] =
              reinterpret_cast<const Step*>(steps + min(row + m, totals.rows - 1) * row_bytes);
        }
        Sum sum[kStreams][kInputs] = {};
        for (int64_t done = 0, length; done < steps_in_row; done += length) {
          if (__builtin_expect(offset < room, true)) {
            JQ_UNROLL for (int s = 0; s < kStreams; ++s) loads.rows[s] = data + starts[s] + offset;
            length = steps_in_row;
          } else {
            JQ_UNROLL for (int s = 0; s < kStreams; ++s) loads.rows[s] =
                codes.at(starts[s] + offset + done * Stream::kBytes);
            length = 1;
          }
          for (loads.byte = 0; loads.byte < length * Stream::kBytes; loads.byte += Stream::kBytes) {
            stream.add(sum, loads, inputs);
            JQ_UNROLL for (const uint8_t* start : loads.rows) prefetch(start, loads.byte + ahead);
            JQ_UNROLL for (int m = 0; m < kInputs; ++m) inputs[m] += 1;
          }
        }
        JQ_UNROLL for (int s = 0; s < kStreams; ++s) {
          JQ_UNROLL for (int m = 0; m < kInputs; ++m) sums[m][tops[s] + n] = sum[s][m];
          loads.scales[s] += staged.stride;
        }
      }
      for (int m = 0; m < kInputs && row + m < totals.rows; ++m)
        add_lanes(sums[m], count, totals, row + m, first - task.outputs.begin);
    }
  }
}

}  // namespace jaxquant::JQ_BUILD
