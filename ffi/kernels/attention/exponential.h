// exp and tanh for the softmax, each within a few units in the last place.
#pragma once

#include "simd/simd.h"

namespace jaxquant::JQ_BUILD {

// Below this, exp gives 0. A weight then stays far from the subnormals, which are slow.
constexpr float kLeastExponent = -64;

// e^x = power (1 + excess), where `power` is the nearest power of two.
struct Exponential {
  F32 power, excess;
};

// For x from kLeastExponent to 0.
JQ_INLINE Exponential split_exponential(F32 x) {
  const F32 log2_e = splat(1.44269504f);
  // Adding this rounds to an integer, and leaves its biased exponent in the low bits.
  const F32 shifter = splat(0x1.8p23f + 127);
  const F32 shifted = multiply_add(x, log2_e, shifter);
  const F32 r = multiply_add(x, log2_e, shifter - shifted);
  // A fit of (2^r - 1) / r on [-1/2, 1/2], with a relative error of 2e-8.
  F32 fit = splat(1.5395253e-4f);
  fit = multiply_add(fit, r, splat(1.3390700e-3f));
  fit = multiply_add(fit, r, splat(9.6182628e-3f));
  fit = multiply_add(fit, r, splat(5.5503577e-2f));
  fit = multiply_add(fit, r, splat(0.24022649f));
  fit = multiply_add(fit, r, splat(0.69314718f));
  return {F32(U32(shifted) << 23), fit * r};
}

// For x up to 0. NaN stays NaN.
JQ_INLINE F32 exp(F32 x) {
  const auto [power, excess] = split_exponential(x);
  return x < kLeastExponent ? F32{} : multiply_add(power, excess, power);
}

// By way of e^y - 1, which keeps its relative precision near 0.
JQ_INLINE F32 tanh(F32 x) {
  const F32 y = abs(x) * -2;
  const auto [power, excess] = split_exponential(y);
  const F32 less_one = y < kLeastExponent ? splat(-1.0f) : multiply_add(power, excess, power - 1);
  return with_sign_of(x, abs(less_one / (less_one + 2)));
}

}  // namespace jaxquant::JQ_BUILD
