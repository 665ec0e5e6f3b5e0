// A weight is level * scale + offset. Over a block of K, the offsets add
//
//   offset * sum x
//
// to a result. That is a product of its own, with a term for each block, so the loops over the
// codes need not know of it. Only panels of floats have the offsets added to their weights.
#pragma once

#include "kernels/products/driver.h"

namespace jaxquant::JQ_BUILD {

// For whoever prepares that row to fill.
JQ_INLINE float* cleared_block_sums(const ProductJob& job, int64_t row) {
  float* sums = job.block_sums + row * job.block_sums_stride;
  std::memset(sums, 0, job.block_sums_stride * sizeof(float));
  return sums;
}

// Adds the terms of the blocks that begin within `k`, if the weights have offsets.
void add_offsets(const ProductJob& job, const Task& task, Range k, Scratch& scratch, Totals totals);

}  // namespace jaxquant::JQ_BUILD
