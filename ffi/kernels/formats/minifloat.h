// Any float layout whose normal numbers lie within those of float32.
#pragma once

#include "kernels/formats/rounding.h"

namespace jaxquant::JQ_BUILD {

constexpr int32_t kInfinityBits = 0x7f800000, kNanBits = 0x7fc00000;

JQ_INLINE float power_of_two(int exponent) {
  const int32_t bits = exponent >= -126   ? (exponent + 127) << 23
                       : exponent >= -149 ? 1 << (exponent + 149)
                                          : 0;
  return load<float>(&bits);
}

class Minifloat {
 public:
  Minifloat() = default;

  JQ_INLINE explicit Minifloat(const Format& format)
      : mantissa_bits_(format.mantissa_bits),
        sign_position_(format.exponent_bits + format.mantissa_bits),
        unsigned_zero_(format.specials == Specials::kFnuz),
        all_ones_(int32_t((1u << sign_position_) - 1)),
        largest_code_(all_ones_),
        smallest_normal_bits_((128 - format.bias) << 23),
        quantum_(power_of_two(1 - format.bias - mantissa_bits_)),
        half_binade_(power_of_two(mantissa_bits_ - 1)),
        rebias_(uint32_t(127 - format.bias) << 23) {
    // With float32's own bias, subnormals are right as they are.
    if (rebias_) doubling_ = 2, leading_one_ = power_of_two(1 - format.bias);
    if (format.specials == Specials::kIeee) {
      infinity_code_ = all_ones_ >> mantissa_bits_ << mantissa_bits_;
      largest_code_ = infinity_code_ - 1;
      special_bits_ = kInfinityBits;
      nan_code_ = infinity_code_ | 1 << (mantissa_bits_ - 1);
    } else if (format.specials == Specials::kFn) {
      nan_code_ = largest_code_--;
    } else if (unsigned_zero_) {
      nan_code_ = all_ones_ + 1;
    }
    largest_bits_ = I32(magnitude_of(splat(largest_code_)))[0];
  }

  int mantissa_bits() const { return mantissa_bits_; }
  int32_t largest_bits() const { return largest_bits_; }
  int32_t smallest_normal_bits() const { return smallest_normal_bits_; }
  float smallest_subnormal() const { return quantum_; }

  JQ_INLINE F32 decode(I32 codes) const {
    const I32 field = codes & all_ones_;
    const auto sign = F32(U32(codes) << (31 - sign_position_));
    const auto special = F32(U32(field) << (23 - mantissa_bits_) | special_bits_);
    const F32 value = with_sign_of(sign, field > largest_code_ ? special : magnitude_of(field));
    if (!unsigned_zero_) return value;
    return I32(value) == INT32_MIN ? F32(splat(kNanBits)) : value;
  }

  JQ_INLINE I32 encode(F32 v, Rounding mode, Overflow overflow, U32 random) const {
    const I32 magnitude = magnitude_bits(v);
    I32 field, nan = magnitude > kInfinityBits;
    if (overflow == Overflow::kSaturate) {
      field = rounded_field(v, min(magnitude, splat(largest_bits_)), mode, random);
    } else {
      field = unbounded_field(v, mode, random);
      const I32 nonfinite = (magnitude == kInfinityBits) |
                            ((field > largest_code_) & overflows_to_infinity(mode, I32(v) >> 31));
      field = nonfinite ? splat(largest_code_ + 1) : min(field, splat(largest_code_));
      if (infinity_code_ < 0) nan |= nonfinite;
    }
    I32 codes = field | I32(U32(v) >> 31 << sign_position_);
    if (unsigned_zero_) codes = field == 0 ? field : codes;
    return nan ? splat(nan_code_) : codes;
  }

  JQ_INLINE I32 is_inside(F32 v, Rounding mode, U32 random) const {
    return (unbounded_field(v, mode, random) <= largest_code_) &
           (magnitude_bits(v) < kInfinityBits);
  }

 private:
  // The value of a finite code's exponent and mantissa fields.
  JQ_INLINE F32 magnitude_of(I32 field) const {
    const auto as_if_normal = F32((U32(field) << (23 - mantissa_bits_)) + rebias_);
    // A subnormal has twice that step and no leading 1. For a normal number this gives more.
    return min(as_if_normal, multiply_add(as_if_normal, splat(doubling_), splat(-leading_one_)));
  }

  JQ_INLINE I32 unbounded_field(F32 v, Rounding mode, U32 random) const {
    return rounded_field(v, min(magnitude_bits(v), splat(kInfinityBits - 1)), mode, random);
  }

  // Scales a finite magnitude so that its binade's step is 1, which makes this integer rounding.
  JQ_INLINE I32 rounded_field(F32 sign, I32 magnitude, Rounding mode, U32 random) const {
    const bool sees_tiny =
        mode == Rounding::kFloor || mode == Rounding::kCeil || mode == Rounding::kToOdd;
    if (sees_tiny) {
      // Scaling down must not lose the last trace of a value.
      magnitude = magnitude == 0 ? magnitude : max(magnitude, I32(splat(quantum_ * 0x1p-8f)));
    }
    const I32 binade = max(magnitude & kInfinityBits, splat(smallest_normal_bits_));
    F32 steps = F32(magnitude) * F32(kInfinityBits - binade) * half_binade_;
    // A normal number's leading 1 carries into the exponent field, so that counts from 0.
    I32 base = (binade - smallest_normal_bits_) >> (23 - mantissa_bits_);
    if (mantissa_bits_ == 0) {
      // The last bit is the exponent's, and rounding goes by the parity of `steps`.
      steps -= to_float(base & 1);
      base += base & 1;
    }
    const bool sees_sign = mode == Rounding::kFloor || mode == Rounding::kCeil;
    if (!sees_sign) return base + to_int(round(mode, steps, random));
    return base + to_int(abs(round(mode, with_sign_of(sign, steps), random)));
  }

  int mantissa_bits_ = 0, sign_position_ = 0;
  bool unsigned_zero_ = false;
  int32_t all_ones_ = 0, largest_code_ = 0, infinity_code_ = -1, nan_code_ = 0;
  int32_t smallest_normal_bits_ = 0, largest_bits_ = 0;  // As float32.
  float quantum_ = 0, half_binade_ = 0, doubling_ = 1, leading_one_ = 0;
  uint32_t rebias_ = 0, special_bits_ = kNanBits;
};

}  // namespace jaxquant::JQ_BUILD
