// The binary product's choice of loop, and its stream for one row. There each lane takes a word.

#include "kernels/products/binary.h"

namespace jaxquant::JQ_BUILD {
namespace {

// The inputs for one load of weights.
struct BinaryStep {
  I32 blocks;
  U32 bits;
  U32 low, high;         // Which bits of each byte's low and high nibble count.
  F32 if_equal, if_not;  // The scaled sum if no bits differ, and what each one that does adds.
};

template <bool kScaled>
struct RowStream {
  using Sum = F32;
  using Step = BinaryStep;
  static constexpr int kCodes = kWordBits * kLanes, kBytes = sizeof(U32);
  static constexpr int kInputs = 1, kStreams = kStreamedSums;

  JQ_INLINE void add(F32 (&totals)[kStreams][1], const Loads<kStreams>& loads,
                     const Step* const (&steps)[1]) const {
    static constexpr uint8_t kPopcounts[16] = {0, 1, 1, 2, 1, 2, 2, 3, 1, 2, 2, 3, 2, 3, 3, 4};
    const U32 table = load_repeated(kPopcounts);
    const Step& step = *steps[0];
    JQ_UNROLL for (int s = 0; s < kStreams; ++s) {
      const U32 differ = load<U32>(loads.codes(s)) ^ step.bits;
      const U32 bytes =
          shuffle_bytes(table, differ & step.low) + shuffle_bytes(table, differ >> 4 & step.high);
      const auto count = I32(bytes * 0x01010101 >> 24);
      const F32 sum = multiply_add(to_float(count), step.if_not, step.if_equal);
      totals[s][0] =
          kScaled ? multiply_add(sum, gather_adjacent(loads.scales[s], step.blocks), totals[s][0])
                  : totals[s][0] + sum;
    }
  }
};

bool streams(const ProductJob& job) {
  return job.m == 1 && can_stream_rows(job.weights, kWordBits);
}

Schedule schedule(const ProductJob& job) {
  if (!streams(job)) return schedule_binary_panels(job);
  const int64_t steps = ceil_div(job.k, kWordBits * kLanes);
  return {Loop::kBinary, kWordBits, job.k, steps * int64_t(sizeof(BinaryStep)), job.k};
}

void fill_steps(const ProductJob& job, int64_t row) {
  auto* step = reinterpret_cast<BinaryStep*>(job.prepared + row * job.schedule.prepared_row_bytes);
  BlockCursor cursor({0, job.k}, job.weights.column_block, kWordBits);
  for (int64_t k = 0; k < job.k; ++step) {
    *step = BinaryStep();
    step->blocks = cursor.next();
    for (int i = 0; i < kLanes && k < job.k; ++i, k += kWordBits) {
      const float scale = input_scale(job, row, k);
      step->bits[i] = input_word(job, row, k);
      step->low[i] = bits_within(job, k) & kLowNibbles;
      step->high[i] = bits_within(job, k) >> 4 & kLowNibbles;
      step->if_equal[i] = float(min(kWordBits, job.k - k)) * scale, step->if_not[i] = -2 * scale;
    }
  }
}

void prepare(const ProductJob& job, Range rows) {
  for (int64_t row = rows.begin; row < rows.end; ++row)
    (streams(job) ? fill_steps : prepare_binary_panels)(job, row);
}

void multiply(const ProductJob& job, const Task& task, Scratch& scratch) {
  if (!streams(job)) return multiply_binary_panels(job, task, scratch);
  const Totals totals = Totals::cleared(scratch.totals[0], task);
  const auto run = [&](auto stream) {
    const int64_t bytes = job.schedule.prepared_row_bytes;
    stream_rows(job, task, stream,
                job.prepared + (task.rows.begin - job.prepared_rows.begin) * bytes, bytes, scratch,
                totals);
  };
  has_blocks(job) ? run(RowStream<true>{}) : run(RowStream<false>{});
  Parameters parameters(job.weights, task.matrix, scratch);
  write_binary_results(
      job, task, totals,
      has_blocks(job) ? nullptr : parameters.by_output({0, 1}, task.outputs).scales);
}

}  // namespace

extern const ProductKernels kBinaryProduct;
const ProductKernels kBinaryProduct = {schedule, prepare, nullptr, multiply, nullptr, nullptr};

}  // namespace jaxquant::JQ_BUILD
