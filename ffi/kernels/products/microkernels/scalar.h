// Plain C++. The tile is 2 rows by 2 vectors. microkernel.h describes the members.
#pragma once

namespace jaxquant::JQ_BUILD {

struct WideDot : QuadDot<WideDot> {
  static constexpr int kTileRows = 2, kTileVectors = 2;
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

}  // namespace jaxquant::JQ_BUILD
