// What the handlers of products and of convolutions read alike.
#pragma once

#include "handlers/weights.h"

namespace jaxquant {

struct ProductArrays {
  Array input, scale, zero_point;
  WeightArrays weights;
  Array indices, output;

  explicit ProductArrays(Call& call);
};

// Describes the weights and the result, for inputs whose batch axes begin `batch`. Returns how
// many matrices there are.
int64_t describe_product(Call& call, const ProductArrays& arrays, const Shape& batch,
                         ProductJob& job);

// Completes a job whose inputs are described too. Returns the kernels that run it.
const ProductKernels& in_floats(Call& call, const ProductJob& job);
const ProductKernels& in_integers(Call& call, ProductJob& job);

}  // namespace jaxquant
