// An integer format's range, applied to floats that are already whole.
#pragma once

#include "kernels/jobs.h"
#include "simd/simd.h"

namespace jaxquant::JQ_BUILD {

JQ_INLINE F32 zero_if_nan(F32 v) { return v == v ? v : F32{}; }

// Modulo 2^32, and 0 for NaN and the infinities.
JQ_INLINE I32 wrap_to_int(F32 whole) {
  // Every float this large is a multiple of 2^32.
  whole = abs(whole) < 0x1p56f ? whole : F32{};
  const F32 rest = whole - round_even(whole * 0x1p-32f) * 0x1p32f;
  return to_int(rest == 0x1p31f ? -rest : rest);
}

class IntegerRange {
 public:
  JQ_INLINE explicit IntegerRange(const Format& format)
      : low_(format.low),
        high_(format.high),
        low_float_(toward_zero(low_)),
        high_float_(toward_zero(high_)) {}

  JQ_INLINE I32 contains(F32 whole) const { return (whole >= low_float_) & (whole <= high_float_); }

  // Exact for formats of up to 24 bits. `whole` may not be NaN, here and in `saturate`.
  JQ_INLINE F32 clamped(F32 whole) const {
    return clamp(whole, splat(low_float_), splat(high_float_));
  }

  JQ_INLINE I32 saturate(Type type, F32 whole) const {
    if (bits_of(type) < 32) return to_int(clamped(whole));
    const F32 nearest = clamped(whole);
    I32 codes = to_int(type == kS32 ? nearest : nearest >= 0x1p31f ? nearest - 0x1p32f : nearest);
    // No float is as large as the ends of these ranges without being larger.
    codes = whole > high_float_ ? splat(int32_t(high_)) : codes;
    return whole < low_float_ ? splat(int32_t(low_)) : codes;
  }

  JQ_INLINE I32 saturate(Type source, I32 codes) const {
    if (source == kU32) return I32(min(U32(codes), splat(uint32_t(high_))));
    return clamp(codes, splat(int32_t(low_)), splat(int32_t(min<int64_t>(high_, INT32_MAX))));
  }

 private:
  static JQ_INLINE float toward_zero(int64_t limit) {
    const auto nearest = float(limit);
    return int64_t(nearest) == limit ? nearest : nearest * 0x1.fffffep-1f;
  }

  int64_t low_, high_;
  float low_float_, high_float_;
};

}  // namespace jaxquant::JQ_BUILD
