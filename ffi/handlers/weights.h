// The weights of a product, from XLA's buffers to matrices.
#pragma once

#include "handlers/call.h"
#include "kernels/products/job.h"

namespace jaxquant {

void pad(const Stream& stream, Padded& padded);

// A parameter with one level, or with two: packed integers, and a float for each run of them.
struct ParameterArrays {
  Array values = {}, factors = {};
  // Of those integers: how many more would fit a row's bytes, and how many along which axis, -1 or
  // -2, share a float.
  Format format = {};
  int64_t padding = 0, axis = 0, run = 0;

  explicit operator bool() const { return bool(values); }
};

// A zero point of floats, or with two levels, is an offset.
struct WeightArrays {
  Array data;
  ParameterArrays scale, zero_point, tensor_scale;
};

WeightArrays read_weights(Call& call);

// Describes weights whose stored axes are (*batch, *rows, *more batch, *columns), for inputs of the
// shape (*batch, *more batch, *others, K). Along a batch axis the weights may have length 1.
// Returns how many matrices there are.
int64_t describe_weights(Call& call, const WeightArrays& arrays, const Shape& inputs,
                         Weights& weights);

}  // namespace jaxquant
