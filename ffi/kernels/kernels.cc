#include "kernels/kernels.h"

namespace jaxquant::JQ_BUILD {

extern const Kernels kKernels;
const Kernels kKernels = {cast, quantize, dequantize, find_extremes, choose_parameters, requantize};

}  // namespace jaxquant::JQ_BUILD
