// Float inputs times weights of any format.
#pragma once

#include "kernels/formats/unpack.h"
#include "kernels/products/offsets.h"
#include "kernels/products/streams.h"

namespace jaxquant::JQ_BUILD {

// The prepared inputs: all rows packed for panels, and then, to stream (N, K) weights, each row's
// steps.
class FloatInputs {
 public:
  JQ_INLINE explicit FloatInputs(const ProductJob& job)
      : data_(job.prepared),
        rows_(length_of(job.prepared_rows)),
        packed_bytes_(packed_bytes(job)),
        step_bytes_(job.schedule.prepared_row_bytes - packed_bytes_) {}

  // For each row.
  static int64_t packed_bytes(const ProductJob& job) {
    return ceil_to(job.k, kKCWords) * sizeof(float);
  }
  int64_t step_bytes() const { return step_bytes_; }

  float* packed(int64_t index, int64_t row) const {
    return reinterpret_cast<float*>(data_) + (index * rows_ + row) * kKCWords;
  }
  float* at(int64_t row, uint64_t k) const { return packed(k / kKCWords, row) + k % kKCWords; }
  uint8_t* steps(int64_t row) const { return data_ + rows_ * packed_bytes_ + row * step_bytes_; }

 private:
  uint8_t* data_;
  int64_t rows_, packed_bytes_, step_bytes_;
};

// The inputs for one load of codes: x[i] has those for code i of each run.
template <int kRun>
struct FloatStep {
  I32 blocks;
  F32 x[kRun];
};

// Multiplies by weights that are exactly those of `dequantize`.
void multiply_float_panels(const ProductJob& job, const Task& task, Scratch& scratch,
                           Totals totals);

// These scale sums and not weights, and so may overflow where the result does not.
void stream_float_rows(const ProductJob& job, const Task& task, Scratch& scratch, Totals totals);
void stream_float_columns(const ProductJob& job, const Task& task, Range part, Scratch& scratch,
                          Totals totals);

// Whether the streams take several rows of inputs at once. For all widths, the build would be slow.
constexpr bool shares_decoding(int bits) { return bits == 4 || bits == 8; }

// Whether (K, N) weights keep their parameters for long enough to scale whole sums.
JQ_INLINE bool has_tall_blocks(const Weights& weights) {
  return weights.row_block >= min<int64_t>(16, weights.rows);
}

}  // namespace jaxquant::JQ_BUILD
