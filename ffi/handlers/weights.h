// The weights of a product, from XLA's buffers to matrices.
#pragma once

#include "handlers/call.h"
#include "kernels/products/job.h"

namespace jaxquant {

void pad(const Stream& stream, Padded& padded);

struct WeightArrays {
  Array data, scale, zero_point, tensor_scale;
};

// Describes weights whose stored axes are (*batch, *rows, *more batch, *columns), for inputs of the
// shape (*batch, *more batch, *others, K). Along a batch axis the weights may have length 1.
// Returns how many matrices there are.
int64_t describe_weights(Call& call, const WeightArrays& arrays, const Shape& inputs,
                         Weights& weights);

}  // namespace jaxquant
