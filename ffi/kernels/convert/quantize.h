// What the two quantizers share: the one for any job, and the one for the usual integers.
#pragma once

#include "kernels/convert/broadcast.h"
#include "kernels/formats/integers.h"

namespace jaxquant::JQ_BUILD {

// The float that is rounded to a code.
JQ_INLINE F32 scaled(Formula formula, F32 x, F32 scale, F32 zero_point) {
  switch (formula) {
    case Formula::kDivide:
      return x / scale;
    case Formula::kReciprocal:
      return x * (1.0f / scale);
    case Formula::kFused:
      return fma(x, 1.0f / scale, zero_point);
    default:
      return (x - zero_point) / scale * 256.0f;
  }
}

// Whether a job rounds to the nearest integer of up to 16 bits, for its codes or their values.
bool rounds_to_nearest_integers(const QuantizeJob& job);
void quantize_to_nearest_integers(const QuantizeJob& job, Range range);

}  // namespace jaxquant::JQ_BUILD
