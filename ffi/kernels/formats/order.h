// Floats as integers that sort the same way, with -0 under +0.
#pragma once

#include "simd/simd.h"

namespace jaxquant::JQ_BUILD {

JQ_INLINE I32 order_key(F32 v) { return I32(v) ^ I32(U32(I32(v) >> 31) >> 1); }
JQ_INLINE F32 from_order_key(I32 key) { return F32(order_key(F32(key))); }

}  // namespace jaxquant::JQ_BUILD
