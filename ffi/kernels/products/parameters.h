// The weights' scales, zero points and offsets, decoded to floats a few at a time. This is the only
// place in the products that knows their types, their layout, and that they may have two levels.
#pragma once

#include "kernels/formats/codec.h"
#include "kernels/products/job.h"

namespace jaxquant::JQ_BUILD {

// The blocks that `range` touches.
JQ_INLINE Range blocks_of(Range range, int64_t block) {
  if (block == 1) return range;
  return {quotient(range.begin, block), quotient(range.end - 1, block) + 1};
}

// Two tables of the same shape, which may be read in whole vectors. An absent one is null.
struct Staged {
  const float *scales, *zero_points;
  int64_t stride;
};

class Parameters {
 public:
  Parameters(const Weights& weights, int64_t matrix, Scratch& scratch);

  // As they are stored: for each of `count` rows, `step` apart, a value for each of the `blocks`.
  Staged by_row(int64_t first_row, int64_t step, int64_t count, Range blocks);

  // As the microkernels read them: for each of the `blocks` of K, a value for each of the
  // `outputs`.
  Staged by_output(Range blocks, Range outputs);

  // The same for the offsets, which have the stride that the scales would.
  const float* offsets_by_row(int64_t first_row, int64_t step, int64_t count, Range blocks);
  const float* offsets_by_output(Range blocks, Range outputs);

 private:
  struct Reader {
    const WeightParameter& parameter;
    Coder coder;     // Of its floats.
    int64_t origin;  // The offset of this matrix's parameters.

    Reader(const WeightParameter& parameter, int64_t matrix);
  };

  struct Window {
    int64_t first_row, step, rows;
    Range blocks;
  };

  float* read(const Reader& reader, const Window& window, float* floats) const;
  Window window_of(Range blocks, Range outputs) const;
  bool is_stored_by_output(Range blocks) const;
  const float* to_lines(const float* grid, Range blocks, Range outputs, float* lines) const;

  const Weights& weights_;
  Reader scale_, zero_point_, offset_, tensor_scale_;
  Scratch& scratch_;
};

}  // namespace jaxquant::JQ_BUILD
