#include "kernels/products/offsets.h"

namespace jaxquant::JQ_BUILD {
namespace {

// So many offsets are decoded at once, and stay in the first-level cache for all rows.
constexpr int64_t kAtOnce = 1 << 12;

struct Terms {
  Parameters parameters;
  Range blocks, outputs;
  const float* sums;
  int64_t stride;

  const float* sums_of(int64_t row, int64_t block) const { return sums + row * stride + block; }
};

// Lane i is the product of `sums` with row i of the offsets.
JQ_INLINE F32 products(const float* offsets, const float* sums, int64_t count) {
  F32 totals[kLanes] = {};
  int64_t at = 0;
  for (; at + kLanes <= count; at += kLanes) {
    const F32 x = load<F32>(sums + at);
    JQ_UNROLL for (int i = 0; i < kLanes; ++i) {
      totals[i] = multiply_add(load<F32>(offsets + i * count + at), x, totals[i]);
    }
  }
  if (at < count) {
    // The next row's offsets follow, and may not be finite.
    const I32 counts = lane_numbers() < int32_t(count - at);
    const F32 x = load<F32>(sums + at);
    JQ_UNROLL for (int i = 0; i < kLanes; ++i) {
      totals[i] = multiply_add(F32(load<I32>(offsets + i * count + at) & counts), x, totals[i]);
    }
  }
  return reduce_each(totals, [](F32 a, F32 b) { return a + b; });
}

// For (N, K) weights. Lanes run along K.
void add_by_rows(Terms& terms, Totals totals) {
  constexpr int64_t kMaxBlocks = kAtOnce / kLanes;
  const int64_t outputs = length_of(terms.outputs);
  for (int64_t block = 0; block < terms.blocks.end; block += kMaxBlocks) {
    const int64_t count = min(kMaxBlocks, terms.blocks.end - block);
    const int64_t most = quotient(kMaxBlocks, count) * kLanes;
    for (int64_t first = 0; first < outputs; first += most) {
      const int64_t height = min(most, outputs - first);
      const float* offsets = terms.parameters.offsets_by_row(terms.outputs.begin + first, 1, height,
                                                             {block, block + count});
      for (int64_t row = 0; row < totals.rows; ++row) {
        for (int64_t n = 0; n < height; n += kLanes) {
          float* total = totals.at(row, first + n);
          const F32 some = products(offsets + n * count, terms.sums_of(row, block), count);
          store(total, load<F32>(total) + some);
        }
      }
    }
  }
}

// For (K, N) weights. Lanes run along N, where each of `shares` serves a block of outputs.
void add_by_columns(Terms& terms, const Weights& weights, Totals shares, Totals totals) {
  constexpr int kVectors = 4;
  const Range columns = blocks_of(terms.outputs, weights.column_block);
  const int64_t width = length_of(columns), most = max<int64_t>(kAtOnce / width, 4);
  for (int64_t block = terms.blocks.begin; block < terms.blocks.end; block += most) {
    const int64_t depth = min(most, terms.blocks.end - block);
    const float* offsets = terms.parameters.offsets_by_row(block * weights.row_block,
                                                           weights.row_block, depth, columns);
    for (int64_t row = 0; row < totals.rows; ++row) {
      const float* sums = terms.sums_of(row, block);
      for (int64_t n = 0; n < width; n += kVectors * kLanes) {
        F32 some[kVectors];
        float* share = shares.at(row, n);
        JQ_UNROLL for (int v = 0; v < kVectors; ++v) some[v] = load<F32>(share + v * kLanes);
        for (int64_t k = 0; k < depth; ++k) {
          JQ_UNROLL for (int v = 0; v < kVectors; ++v) {
            const F32 offset = load<F32>(offsets + k * width + n + v * kLanes);
            some[v] = multiply_add(offset, splat(sums[k]), some[v]);
          }
        }
        JQ_UNROLL for (int v = 0; v < kVectors; ++v) store(share + v * kLanes, some[v]);
      }
    }
  }
  if (shares.data == totals.data) return;
  for (int64_t row = 0; row < totals.rows; ++row) {
    for (int64_t n = terms.outputs.begin, i = 0; i < width; ++i) {
      const int64_t end = min((columns.begin + i + 1) * weights.column_block, terms.outputs.end);
      for (const float share = *shares.at(row, i); n < end; ++n)
        *totals.at(row, n - terms.outputs.begin) += share;
    }
  }
}

}  // namespace

void add_offsets(const ProductJob& job, const Task& task, Range k, Scratch& scratch,
                 Totals totals) {
  const Weights& weights = job.weights;
  if (!is_present(weights.offset)) return;
  Terms terms = {
      Parameters(weights, task.matrix, scratch),
      {ceil_div(k.begin, weights.k_block), ceil_div(k.end, weights.k_block)},
      task.outputs,
      job.block_sums + (task.rows.begin - job.prepared_rows.begin) * job.block_sums_stride,
      job.block_sums_stride};
  if (!weights.is_kn) return add_by_rows(terms, totals);
  const bool is_shared = weights.column_block > 1;
  add_by_columns(terms, weights, is_shared ? Totals::cleared(scratch.totals[1], task) : totals,
                 totals);
}

}  // namespace jaxquant::JQ_BUILD
