// What the handlers of products and of convolutions read alike.
#pragma once

#include "handlers/weights.h"

namespace jaxquant {

struct ProductArrays {
  Array input, scale, zero_point;
  WeightArrays weights;
  Array indices, output;
};

constexpr size_t kMaxProducts = 4;

// A call's first `count` results are products. Its operands are the input with its parameters,
// which the products share, and then for each of them the weights and their indices.
std::vector<ProductArrays> read_products(Call& call, size_t count);

// Describes the weights and the result, for inputs whose batch axes begin `batch`. Returns how
// many matrices there are.
int64_t describe_product(Call& call, const ProductArrays& arrays, const Shape& batch,
                         ProductJob& job);

// Completes a job whose inputs are described too. Returns the kernels that run it.
const ProductKernels& in_floats(Call& call, const ProductJob& job);
const ProductKernels& in_integers(Call& call, ProductJob& job);

}  // namespace jaxquant
