// The two ways to multiply a panel of float inputs by quantized weights. Both sum each output in an
// order that depends only on the shapes, never on how the work is divided.
#pragma once

#include "kernels/convert/spread.h"

namespace jaxquant::JQ_BUILD {

// Rows of floats. Strides are odd multiples of a cache line, so that rows do not evict each other.
struct Rows {
  float* data;
  int64_t stride;

  static constexpr int64_t stride_for(int64_t length) { return ceil_to(length, 32) + 16; }
  float* operator[](int64_t row) const { return data + row * stride; }
  Rows from(int64_t row, int64_t column) const { return {(*this)[row] + column, stride}; }
};

struct Task {
  const MatmulJob& job;
  const Panel& panel;
  int64_t rows, outputs;
  Rows sums;  // Zero at first, with room for a strip of columns past the last.
  float* scratch;

  static constexpr int64_t sums_stride(int64_t outputs) {
    return Rows::stride_for(outputs + 4 * kLanes);
  }

  // The flat index of the weight for a term and one of the panel's outputs.
  int64_t weight_index(int64_t term, int64_t output) const {
    const auto [terms, all_outputs, sums_rows] = job.shape;
    if (!sums_rows) return stored_row(output) * terms + term;
    return (panel.matrix * terms + term) * all_outputs + panel.outputs.begin + output;
  }
  // For weights stored (out, in).
  int64_t stored_row(int64_t output) const {
    return panel.matrix * job.shape.outputs + panel.outputs.begin + output;
  }

  // Some terms of each input row, in float32 and with zeros up to a whole vector.
  void read_inputs(int64_t first_term, int64_t count, Rows inputs) const {
    const int64_t width = bits_of(job.input.format.type) / 8, terms = job.shape.terms;
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t start = (panel.rows.begin + row) * terms + first_term;
      for (int64_t byte = 0; count < terms && byte < count * width; byte += kCacheLine) {
        prefetch(job.input.data, (start + 2 * terms) * width + byte);
      }
      read_floats(job.input, start, count, inputs[row]);
    }
  }
};

// Decodes weights in registers. Returns false, having done nothing, if there are too many rows
// or the weights are too irregular.
bool multiply_few_rows(const Task& task);
// Dequantizes a tile of weights at a time, for any format and grouping.
void multiply_by_tiles(const Task& task);

}  // namespace jaxquant::JQ_BUILD
