// Bits that stand for -1 and 1, times (N, K) weights of the same kind. Over any part of K,
//
//   sum x w = length - 2 popcount(x ^ w)
#pragma once

#include "kernels/products/streams.h"

namespace jaxquant::JQ_BUILD {

constexpr int64_t kWordBits = 32;  // Blocks are whole words.
constexpr uint32_t kLowNibbles = 0x0f0f0f0f;

// Which bits of the word that begins at `k` lie within K.
JQ_INLINE uint32_t bits_within(const ProductJob& job, int64_t k) {
  return job.k - k >= kWordBits ? ~0u : ~(~0u << max<int64_t>(job.k - k, 0));
}

// The others are cleared. `row` counts from the first prepared one.
JQ_INLINE uint32_t input_word(const ProductJob& job, int64_t row, int64_t k) {
  const int64_t byte = (job.prepared_rows.begin + row) * ceil_div(job.k, 8) + k / 8;
  return load<uint32_t>(readable_at(job.inputs.values, byte)) & bits_within(job, k);
}

// Without blocks, the totals are exact sums until `write_binary_results` scales them.
JQ_INLINE bool has_blocks(const ProductJob& job) {
  return job.inputs.block < job.k || job.weights.k_block < job.k;
}

JQ_INLINE float input_scale(const ProductJob& job, int64_t row, int64_t k) {
  if (!has_blocks(job)) return 1;
  const int64_t block = job.inputs.block, blocks = quotient(job.k - 1, block) + 1;
  return job.inputs.scales[(job.prepared_rows.begin + row) * blocks + quotient(k, block)];
}

// `scales` has one for each of the task's outputs, if there are no blocks.
JQ_INLINE void write_binary_results(const ProductJob& job, const Task& task, Totals totals,
                                    const float* scales) {
  const float* row_scales = job.inputs.scales + task.rows.begin;
  write_results(job, task, totals, [&](int64_t row, int64_t n, F32 total) JQ_INLINE_LAMBDA {
    return scales ? total * row_scales[row] * load<F32>(scales + n) : total;
  });
}

Schedule schedule_binary_panels(const ProductJob& job);
void prepare_binary_panels(const ProductJob& job, int64_t row);
void multiply_binary_panels(const ProductJob& job, const Task& task, Scratch& scratch);

}  // namespace jaxquant::JQ_BUILD
