// The builds of the kernels in this library, and which of them this processor can run.
#pragma once

#include <string_view>
#include <vector>

#include "kernels/attention/job.h"
#include "kernels/products/epilogue.h"
#include "kernels/products/job.h"

namespace jaxquant {

struct Build {
  std::string_view name;  // An instruction set, and after a "+" its extension.
  const Kernels& kernels;
  const ProductKernels &float_product, &integer_product, &binary_product;
  const AttentionKernels& attention;
  EpilogueKernel& epilogue;
  bool runnable;
};

// Slowest first.
const std::vector<Build>& builds();

}  // namespace jaxquant
