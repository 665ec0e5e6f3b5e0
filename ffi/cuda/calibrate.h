// Finds each group's parameters and quantizes it, in one pass over memory.
#pragma once

#include "cuda/convert.h"

// How far a group's finite values lie below and above zero.
struct Span {
  float below, above;
};

// The largest of a value over each kTeam neighbouring threads.
template <int kTeam>
DEVICE float team_maximum(float value) {
  UNROLL for (int step = 1; step < min(kTeam, 32); step *= 2) {
    value = fmaxf(value, as_float(shuffle(as_bits(value), (thread_index() % 32) ^ step)));
  }
  if constexpr (kTeam > 32) {
    SHARED float of_warps[32];
    sync_block();
    if (thread_index() % 32 == 0) of_warps[thread_index() / 32] = value;
    sync_block();
    const float* of_team = of_warps + thread_index() / kTeam * (kTeam / 32);
    UNROLL for (int i = 0; i < kTeam / 32; ++i) value = fmaxf(value, of_team[i]);
  }
  return value;
}

// `magnitude / unit` in e8m0: from the exponents alone, or rounded up.
DEVICE uint32_t power_of_two_ratio(float magnitude, float unit, bool rounds_up) {
  // Subnormals are made normal first.
  const int lift = magnitude < power_of_two(-126) ? 64 : 0;
  const int a = as_bits(magnitude * power_of_two(lift)), b = as_bits(unit);
  const int exponent = (rounds_up ? (a - b + 0x7fffff) >> 23 : (a >> 23) - (b >> 23)) - lift;
  return min(max(exponent, -127), 127) + 127;
}

template <typename Scale>
DEVICE float normal_in(float scale) {
  return fminf(fmaxf(scale, power_of_two(Scale::kLowestExponent)), Scale::value(Scale::kLargest));
}

// Positive and finite. Subnormals lie so far apart that rounding down would clip much of the range.
template <typename Scale>
DEVICE uint32_t stored_scale(float scale) {
  scale = normal_in<Float32>(scale);
  if constexpr (Scale::kLowestExponent > Float32::kLowestExponent) {
    if (scale < power_of_two(Scale::kLowestExponent)) {
      return uint32_t(ceilf(scale * power_of_two(Scale::kMantissaBits - Scale::kLowestExponent)));
    }
  }
  return Scale::code(normal_in<Scale>(scale));
}

template <typename Scale, bool kRoundsUp>
DEVICE uint32_t symmetric_scale(float absmax, uint32_t octet, const ConvertJob& job) {
  if constexpr (Scale::kMantissaBits == 0) {
    return power_of_two_ratio(absmax, job.largest, kRoundsUp);
  } else {
    if (!job.tensor_scale.elements)
      return stored_scale<Scale>(absmax == 0 ? 1 : absmax / job.largest);
    constexpr uint32_t kDropped = kRoundsUp ? (1 << (23 - Scale::kMantissaBits)) - 1 : 0;
    const float ratio =
        normal_in<Scale>(absmax / job.largest / job.tensor_scale.at<Float32>(octet));
    return Scale::code(as_float((as_bits(ratio) + kDropped) & ~kDropped));
  }
}

template <typename Scale>
DEVICE uint32_t asymmetric_scale(Span extent, const ConvertJob& job) {
  const float steps = job.high - job.low, span = extent.above + extent.below;
  const float step =
      span == as_float(kInfinity) ? extent.above / steps + extent.below / steps : span / steps;
  if constexpr (Scale::kMantissaBits == 0) {
    return power_of_two_ratio(step, 1, true);
  } else {
    return stored_scale<Scale>(span == 0 ? 1 : step);
  }
}

// A team of kTeam threads holds a group, in up to kOctets octets each. With kMarks, a group that
// holds NaN or inf gets the scale NaN.
template <typename Q, typename Scale, typename ZeroPoint, bool kSymmetric, bool kRoundsUp,
          bool kMarks, int kTeam, int kOctets>
KERNEL(kTeam > kConvertThreads ? kTeam : kConvertThreads)
void calibrate(const ConvertJob job) {
  const uint32_t length = job.scale.octets, member = thread_index() % kTeam;
  const uint32_t group = block_index() * (thread_count() / kTeam) + thread_index() / kTeam;
  const uint32_t first = min(group * length, job.octets - length);

  typename Q::Values values[kOctets];
  UNROLL for (int i = 0; i < kOctets; ++i) {
    values[i] = Q::Values::load(job.source, first + min(member + i * kTeam, length - 1));
  }
  Span extent = {};
  UNROLL for (int i = 0; i < 8 * kOctets; ++i) {
    // Times 0, what is not finite becomes NaN, which fminf and fmaxf pass over.
    float x = Q::Value::value(values[i / 8][i % 8]);
    x = kMarks ? fminf(fmaf(x, 0, x), as_float(kInfinity)) : fmaf(x, 0, x);
    extent.above = fmaxf(extent.above, kSymmetric ? fabsf(x) : x);
    if (!kSymmetric) extent.below = fmaxf(extent.below, -x);
  }
  extent.above = fabsf(team_maximum<kTeam>(extent.above));
  if (!kSymmetric) extent.below = fabsf(team_maximum<kTeam>(extent.below));
  if (first != group * length) return;
  const bool is_marked = kMarks && extent.above == as_float(kInfinity);
  if (is_marked) extent = {};

  uint32_t code = kSymmetric ? symmetric_scale<Scale, kRoundsUp>(extent.above, first, job)
                             : asymmetric_scale<Scale>(extent, job);
  int zero_point = 0;
  if constexpr (kIsPresent<ZeroPoint>) {
    zero_point = kSymmetric ? int(job.largest) + 1
                            : integer_code(job.low + extent.below / Scale::value(code), 0, job);
    if (member == 0) job.zero_point.set<ZeroPoint>(group, zero_point);
  }
  if (is_marked) code = Scale::kNanCode;
  if (member == 0) job.scale.set<Scale>(group, code);
  const float scale = Scale::value(code) * job.tensor_scale.at<Float32>(first, 1);
  UNROLL for (int i = 0; i < kOctets; ++i) {
    if (member + i * kTeam < length)
      Q::run(values[i], scale, zero_point, first + member + i * kTeam, job);
  }
}
