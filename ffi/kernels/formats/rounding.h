// The rounding modes.
#pragma once

#include "kernels/jobs.h"
#include "simd/simd.h"

namespace jaxquant::JQ_BUILD {

// Whether the magnitude `whole + fraction / 2^32` rounds away from zero. `inexact` says whether
// anything follows the point, even beyond those 32 bits.
JQ_INLINE I32 rounds_away(Rounding mode, I32 negative, U32 whole, U32 fraction, I32 inexact,
                          U32 random) {
  constexpr uint32_t kHalf = 1u << 31;
  switch (mode) {
    case Rounding::kNearestEven:
      return (fraction | (whole & 1)) > kHalf;
    case Rounding::kNearestAway:
      return fraction >= kHalf;
    case Rounding::kFloor:
      return inexact & negative;
    case Rounding::kCeil:
      return inexact & ~negative;
    case Rounding::kToOdd:
      return inexact & I32((whole & 1) - 1);
    case Rounding::kStochastic:
      return fraction > ~random;
    default:
      return I32{};
  }
}

// Whether a finite value that rounds past the largest one becomes infinite.
JQ_INLINE I32 overflows_to_infinity(Rounding mode, I32 negative) {
  if (mode == Rounding::kFloor) return negative;
  if (mode == Rounding::kCeil) return ~negative;
  return splat(mode == Rounding::kTowardZero || mode == Rounding::kToOdd ? 0 : -1);
}

// To the nearest integer, with ties away from zero.
JQ_INLINE F32 round_away(F32 v) {
  // The float just under a half: adding a half itself would carry 0.49999997 up to 1.
  return round_to_zero(v + with_sign_of(v, splat(0x1.fffffep-2f)));
}

// To an integer, still as a float. NaN and infinities stay.
JQ_INLINE F32 round(Rounding mode, F32 v, U32 random) {
  switch (mode) {
    case Rounding::kNearestEven:
      return round_even(v);
    case Rounding::kTowardZero:
      return round_to_zero(v);
    case Rounding::kFloor:
      return round_down(v);
    case Rounding::kCeil:
      return round_up(v);
    case Rounding::kNearestAway:
      return round_away(v);
    default:
      break;
  }
  const I32 may_be_inexact = abs(v) < 0x1p24f;
  const F32 magnitude = may_be_inexact ? abs(v) : F32{};
  const F32 whole = round_to_zero(magnitude);
  // Only 31 bits convert at once, so the upper half of the range wraps around first.
  const F32 rest = (magnitude - whole) * 0x1p32f;
  const auto fraction = U32(to_int(rest >= 0x1p31f ? rest - 0x1p32f : rest));
  const I32 away =
      rounds_away(mode, I32(v) >> 31, U32(to_int(whole)), fraction, magnitude != whole, random);
  return may_be_inexact ? with_sign_of(v, whole - to_float(away)) : v;
}

}  // namespace jaxquant::JQ_BUILD
