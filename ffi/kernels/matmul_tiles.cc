// Products that dequantize a tile of weights, and use it for every input row while it is in cache.

#include "kernels/dequantize.h"
#include "kernels/matmul.h"

namespace jaxquant::JQ_BUILD {
namespace {

void dequantize_row(Dequantizer& dequantizer, int64_t start, int64_t count, int64_t padded_count,
                    float* row) {
  dequantizer.run(start, count, reinterpret_cast<uint8_t*>(row));
  if (count < padded_count) std::memset(row + count, 0, (padded_count - count) * sizeof(float));
}

// Weights stored (out, in): vectors run along the terms, and are summed across at the end.
namespace dots {

constexpr int kRows = kRegisters == 32 ? 4 : 3, kOutputs = kRegisters == 32 ? 6 : 4;
constexpr int64_t kTerms = 1024;

template <int kUsedRows>
JQ_NOINLINE void accumulate(Rows inputs, Rows weights, int64_t terms, Rows sums) {
  F32 partial[kUsedRows][kOutputs] = {};
  for (int64_t k = 0; k < terms; k += kLanes) {
    F32 x[kUsedRows];
    JQ_UNROLL for (int m = 0; m < kUsedRows; ++m) x[m] = load<F32>(inputs[m] + k);
    JQ_UNROLL for (int n = 0; n < kOutputs; ++n) {
      const F32 w = load<F32>(weights[n] + k);
      JQ_UNROLL for (int m = 0; m < kUsedRows; ++m) partial[m][n] =
          multiply_add(x[m], w, partial[m][n]);
    }
  }
  JQ_UNROLL for (int m = 0; m < kUsedRows; ++m) {
    JQ_UNROLL for (int n = 0; n < kOutputs; ++n) sums[m][n] += reduce_add(partial[m][n]);
  }
}

void multiply(const Task& task, Dequantizer& dequantizer) {
  const Rows weights = {task.scratch, Rows::stride_for(kTerms)}, inputs = weights.from(kOutputs, 0);
  for (int64_t k = 0; k < task.job.shape.terms; k += kTerms) {
    const int64_t terms = min(kTerms, task.job.shape.terms - k);
    task.read_inputs(k, terms, inputs);
    for (int64_t n = 0; n < task.outputs; n += kOutputs) {
      for (int i = 0; i < kOutputs; ++i) {
        const int64_t start = task.weight_index(k, min(n + i, task.outputs - 1));
        dequantize_row(dequantizer, start, terms, ceil_to(terms, kLanes), weights[i]);
      }
      for (int64_t m = 0; m < task.rows; m += kRows) {
        with_count<kRows>(task.rows - m, [&](auto rows) {
          accumulate<rows>(inputs.from(m, 0), weights, terms, task.sums.from(m, n));
        });
      }
    }
  }
}

}  // namespace dots

// Weights stored (in, out): vectors run along the outputs, and each input is broadcast.
namespace strips {

constexpr int kRows = 6, kVectors = kRegisters / 8;
constexpr int64_t kStrip = kVectors * kLanes, kTerms = 64;

template <int kUsedRows>
JQ_NOINLINE void accumulate(Rows inputs, Rows weights, int64_t terms, Rows sums) {
  F32 partial[kUsedRows][kVectors] = {};
  for (int64_t k = 0; k < terms; ++k) {
    F32 w[kVectors];
    JQ_UNROLL for (int v = 0; v < kVectors; ++v) w[v] = load<F32>(weights[k] + v * kLanes);
    JQ_UNROLL for (int m = 0; m < kUsedRows; ++m) {
      const F32 x = splat(inputs[m][k]);
      JQ_UNROLL for (int v = 0; v < kVectors; ++v) partial[m][v] =
          multiply_add(x, w[v], partial[m][v]);
    }
  }
  JQ_UNROLL for (int m = 0; m < kUsedRows; ++m) {
    JQ_UNROLL for (int v = 0; v < kVectors; ++v) {
      store(sums[m] + v * kLanes, load<F32>(sums[m] + v * kLanes) + partial[m][v]);
    }
  }
}

void multiply(const Task& task, Dequantizer& dequantizer) {
  const Rows weights = {task.scratch, Rows::stride_for(kNarrowPanel)};
  const Rows inputs = {weights[kTerms], Rows::stride_for(kTerms)};
  for (int64_t k = 0; k < task.job.shape.terms; k += kTerms) {
    const int64_t terms = min(kTerms, task.job.shape.terms - k);
    task.read_inputs(k, terms, inputs);
    for (int64_t first = 0; first < task.outputs; first += kNarrowPanel) {
      const int64_t outputs = min<int64_t>(kNarrowPanel, task.outputs - first);
      for (int64_t i = 0; i < terms; ++i) {
        dequantize_row(dequantizer, task.weight_index(k + i, first), outputs,
                       ceil_to(outputs, kStrip), weights[i]);
      }
      for (int64_t n = 0; n < outputs; n += kStrip) {
        for (int64_t m = 0; m < task.rows; m += kRows) {
          with_count<kRows>(task.rows - m, [&](auto rows) {
            accumulate<rows>(inputs.from(m, 0), weights.from(0, n), terms,
                             task.sums.from(m, first + n));
          });
        }
      }
    }
  }
}

}  // namespace strips

static_assert(kPanelRows * Rows::stride_for(kNarrowPanel + 4 * kLanes) +
                  (kPanelRows + dots::kOutputs) * Rows::stride_for(dots::kTerms) <=
              kScratchFloats);

}  // namespace

void multiply_by_tiles(const Task& task) {
  Dequantizer dequantizer(task.job.weights);
  task.job.shape.sums_rows ? strips::multiply(task, dequantizer)
                           : dots::multiply(task, dequantizer);
}

}  // namespace jaxquant::JQ_BUILD
