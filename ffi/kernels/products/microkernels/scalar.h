// Plain C++. The register tile, MR x NR, is 2 x 8. microkernel.h describes the members.
#pragma once

namespace jaxquant::JQ_BUILD {

struct WideDot : QuadDot<WideDot> {
  static constexpr int kMR = 2, kNRVectors = 2;
  static constexpr bool kTakesUnsigned = true;

  static JQ_INLINE U32 add(U32 sum, U32 w, U32 x) {
    for (int shift = 0; shift < 32; shift += 8)
      sum += (w >> shift & 0xff) * U32(I32(x << (24 - shift)) >> 24);
    return sum;
  }
};
using NarrowDot = WideDot;
using MiddleDot = WideDot;
using RectifiedDot = WideDot;
using SymmetricDot = WideDot;

}  // namespace jaxquant::JQ_BUILD
