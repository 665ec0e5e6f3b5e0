// Products that dequantize a tile of weights, and use it for every input row while it is in cache.
// In a tile, vectors run along the outputs, whichever way the weights are stored.

#include <algorithm>

#include "kernels/convert/dequantize.h"
#include "kernels/products/matmul.h"

namespace jaxquant::JQ_BUILD {
namespace {

// The sums that stay in registers.
constexpr int kRows = 6, kVectors = kRegisters / 8;
constexpr int64_t kStrip = kVectors * kLanes;
// The terms for which a strip of weights stays in the first-level cache, and the inputs in the
// second.
constexpr int64_t kStripTerms = 64, kInputTerms = 256;

constexpr int64_t kInputStride = Rows::stride_for(kInputTerms);
constexpr int64_t kTileFloats = kStripTerms * Rows::stride_for(kNarrowPanel);
constexpr int64_t kSumsFloats = std::max(kPanelRows * Task::sums_stride(kNarrowPanel),
                                         2 * kFewRows * Task::sums_stride(kWidePanel));
static_assert(kSumsFloats + kTileFloats + (kPanelRows + kLanes) * kInputStride <= kScratchFloats);

template <int kUsedRows>
JQ_NOINLINE void accumulate(const float* inputs, Rows weights, int64_t terms, Rows sums) {
  F32 partial[kUsedRows][kVectors] = {};
  for (int64_t k = 0; k < terms; ++k) {
    F32 w[kVectors];
    JQ_UNROLL for (int v = 0; v < kVectors; ++v) w[v] = load<F32>(weights[k] + v * kLanes);
    JQ_UNROLL for (int m = 0; m < kUsedRows; ++m) {
      const F32 x = splat(inputs[m * kInputStride + k]);
      JQ_UNROLL for (int v = 0; v < kVectors; ++v) {
        partial[m][v] = multiply_add(x, w[v], partial[m][v]);
      }
    }
  }
  JQ_UNROLL for (int m = 0; m < kUsedRows; ++m) {
    JQ_UNROLL for (int v = 0; v < kVectors; ++v) {
      store(sums[m] + v * kLanes, load<F32>(sums[m] + v * kLanes) + partial[m][v]);
    }
  }
}

struct Tile {
  int64_t first_term, terms, first_output, outputs;
};

class TiledProduct {
 public:
  explicit TiledProduct(const Task& task)
      : task_(task),
        sums_rows_(task.job.shape.sums_rows),
        // A tile is long in the direction in which the weights are stored.
        tile_terms_(sums_rows_ ? kStripTerms : kInputTerms),
        tile_outputs_(sums_rows_ ? kNarrowPanel : kStrip),
        weights_{task.scratch, sums_rows_ ? Rows::stride_for(kNarrowPanel) : kStrip},
        inputs_{task.scratch + kTileFloats, kInputStride},
        dequantizer_(task.job.weights) {}

  void run() {
    const int64_t terms = task_.job.shape.terms;
    for (int64_t k = 0; k < terms; k += tile_terms_) {
      if (k % kInputTerms == 0) task_.read_inputs(k, min(kInputTerms, terms - k), inputs_);
      for (int64_t n = 0; n < task_.outputs; n += tile_outputs_) {
        const Tile tile = {k, min(tile_terms_, terms - k), n,
                           min(tile_outputs_, task_.outputs - n)};
        sums_rows_ ? dequantize(tile) : dequantize_transposed(tile);
        multiply(tile);
      }
    }
  }

 private:
  void dequantize_run(int64_t term, int64_t output, int64_t count, int64_t padded, float* floats) {
    dequantizer_.run(task_.weight_index(term, output), count, reinterpret_cast<uint8_t*>(floats));
    // What was there before could be subnormal, which is slow to multiply.
    if (count < padded) std::memset(floats + count, 0, (padded - count) * sizeof(float));
  }

  void dequantize(Tile tile) {
    for (int64_t k = 0; k < tile.terms; ++k) {
      dequantize_run(tile.first_term + k, tile.first_output, tile.outputs,
                     ceil_to(tile.outputs, kStrip), weights_[k]);
    }
  }

  void dequantize_transposed(Tile tile) {
    const Rows stored = inputs_.from(task_.rows, 0), weights = weights_;
    for (int64_t n = 0; n < kStrip; n += kLanes) {
      for (int i = 0; i < kLanes; ++i) {
        dequantize_run(tile.first_term, tile.first_output + min(n + i, tile.outputs - 1),
                       tile.terms, ceil_to(tile.terms, kLanes), stored[i]);
      }
      for (int64_t k = 0; k < tile.terms; k += kLanes) {
        F32 square[kLanes];
        JQ_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = load<F32>(stored[i] + k);
        interleave(square);
        JQ_UNROLL for (int i = 0; i < kLanes; ++i) store(weights[k + i] + n, square[i]);
      }
    }
  }

  void multiply(Tile tile) const {
    const int64_t steps = ceil_div(tile.terms, kStripTerms) * ceil_div(tile.outputs, kStrip) *
                          ceil_div(task_.rows, kRows);
    Prefetcher next_tile = prefetcher_after(tile, steps);
    for (int64_t k = 0; k < tile.terms; k += kStripTerms) {
      for (int64_t n = 0; n < tile.outputs; n += kStrip) {
        for (int64_t m = 0; m < task_.rows; m += kRows) {
          next_tile.step();
          with_count<kRows>(task_.rows - m, [&](auto rows) {
            accumulate<rows>(inputs_[m] + tile.first_term % kInputTerms + k, weights_.from(k, n),
                             min(kStripTerms, tile.terms - k),
                             task_.sums.from(m, tile.first_output + n));
          });
        }
      }
    }
  }

  // For the codes in the same columns of the next stored rows.
  Prefetcher prefetcher_after(Tile tile, int64_t steps) const {
    const Stream& codes = task_.job.weights.codes;
    const ProductShape& shape = task_.job.shape;
    const auto bytes = [&](int64_t count) {
      return ceil_div(count * bits_of(codes.format.type), 8);
    };
    const int64_t rows = sums_rows_ ? tile.terms : tile.outputs;
    const int64_t stride = bytes(sums_rows_ ? shape.outputs : shape.terms);
    return {address_of(codes, task_.weight_index(tile.first_term, tile.first_output)),
            rows * stride,
            stride,
            bytes(sums_rows_ ? tile.outputs : tile.terms),
            rows,
            steps};
  }

  const Task& task_;
  const bool sums_rows_;
  const int64_t tile_terms_, tile_outputs_;
  const Rows weights_, inputs_;
  Dequantizer dequantizer_;
};

}  // namespace

void multiply_by_tiles(const Task& task) { TiledProduct(task).run(); }

}  // namespace jaxquant::JQ_BUILD
