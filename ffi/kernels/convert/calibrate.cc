// Parameters from the extremes of each group.

#include "kernels/convert/broadcast.h"
#include "kernels/formats/integers.h"
#include "kernels/formats/order.h"
#include "kernels/kernels.h"

namespace jaxquant::JQ_BUILD {
namespace {

struct Binary {
  I32 exponent, mantissa;
};

JQ_INLINE Binary normalized(F32 magnitude) {
  const I32 subnormal = magnitude < 0x1p-126f;
  const auto bits = I32(subnormal ? magnitude * 0x1p64f : magnitude);
  return {(bits >> 23) - (subnormal & 64), bits & 0x7fffff};
}

// magnitude / unit as an e8m0 code: from the exponents alone, or rounded up.
JQ_INLINE I32 power_of_two_ratio(F32 magnitude, float unit, bool round_up) {
  const Binary a = normalized(magnitude), b = normalized(splat(unit));
  const I32 exponent = a.exponent - b.exponent - (round_up ? a.mantissa > b.mantissa : I32{});
  return magnitude == 0 ? I32{} : clamp(exponent + 127, I32{}, splat(254));
}

// The codes of two results for a vector of groups.
struct Chosen {
  I32 scale, zero_point;
};

class Chooser {
 public:
  explicit Chooser(const CalibrateJob& job)
      : job_(job), type_(job.scale.format.type), scales_(job.scale.format), range_(job.codes) {}

  JQ_INLINE Chosen choose(I32 low, I32 high, View tensor_scale, int64_t i) const {
    if (job_.rule == Rule::kExtremes) return {I32(from_order_key(low)), I32(from_order_key(high))};
    // How far the groups lie below and above zero.
    const I32 below = max(~low, I32{}), above = max(high, I32{});
    const I32 is_finite = max(below, above) < kInfinityBits;
    const Chosen chosen =
        for_extent(F32(below & is_finite), F32(above & is_finite), tensor_scale, i);
    return {is_finite ? chosen.scale : splat(nan_code()), chosen.zero_point};
  }

 private:
  // In each type of scale, it has all bits but the sign.
  JQ_INLINE int32_t nan_code() const {
    return type_ == kE8M0 ? 0xff : INT32_MAX >> (32 - bits_of(type_));
  }

  JQ_INLINE Chosen for_extent(F32 below, F32 above, View tensor_scale, int64_t i) const {
    if (job_.rule == Rule::kAsymmetric) return asymmetric(below, above);
    // An unsigned format is centred on the code just past its largest step.
    const I32 centre = splat(int32_t(job_.codes.high / 2 + 1));
    if (type_ == kE8M0) return {power_of_two_ratio(above, job_.largest, job_.round_up), centre};
    if (tensor_scale) {
      const F32 ratio = above / job_.largest / tensor_scale.at(i);
      return {job_.round_up ? normal(ratio, Rounding::kCeil) : normal(ratio), centre};
    }
    return {stored(above == 0 ? splat(1.0f) : above / job_.largest), centre};
  }

  JQ_INLINE Chosen asymmetric(F32 below, F32 above) const {
    const auto steps = float(job_.codes.high - job_.codes.low);
    const F32 span = above + below;
    const F32 step = I32(span) == kInfinityBits ? above / steps + below / steps : span / steps;
    const I32 scale =
        type_ == kE8M0 ? power_of_two_ratio(step, 1, true) : stored(span == 0 ? splat(1.0f) : step);
    const F32 offset = float(job_.codes.low) + below / scales_.value_of(type_, scale);
    return {scale, to_int(range_.clamped(round_even(offset)))};
  }

  // Subnormals lie so far apart that rounding down would clip up to a third of the range, so a
  // scale among them rounds up. Those of float32 itself are left out, as their reciprocals
  // overflow.
  JQ_INLINE I32 stored(F32 scale) const {
    const Minifloat& format = scales_.minifloat();
    const I32 nearest = normal(scale);
    if (type_ == kF32 || type_ == kBF16) return nearest;
    const F32 tiny = min(scale, F32(splat(format.smallest_normal_bits())));
    const I32 steps = to_int(round_up(tiny * (1 / format.smallest_subnormal())));
    return tiny == scale ? max(steps, splat(1)) : nearest;
  }

  JQ_INLINE I32 normal(F32 scale, Rounding mode = Rounding::kNearestEven) const {
    const Minifloat& format = scales_.minifloat();
    const I32 bits =
        clamp(I32(scale), splat(format.smallest_normal_bits()), splat(format.largest_bits()));
    return type_ == kF32 ? bits : format.encode(F32(bits), mode, Overflow::kSaturate, U32{});
  }

  const CalibrateJob& job_;
  Type type_;
  Coder scales_;
  IntegerRange range_;
};

JQ_INLINE void store_some(const Stream& stream, int64_t first, int64_t count, I32 codes) {
  const Type type = stream.format.type;
  if (count >= kLanes) return store_codes(type, stream.data, first, codes);
  uint8_t padded[sizeof codes];
  store_codes(type, padded, 0, codes);
  std::memcpy(address_of(stream, first), padded, count * bits_of(type) / 8);
}

}  // namespace

void choose_parameters(const CalibrateJob& job, Range groups, Extremes extremes) {
  const Chooser chooser(job);
  Broadcaster tensor_scales(job.tensor_scale);
  for_each_tile(groups, kTile, 0, [&](int64_t start, int64_t count) {
    const View tensor_scale = tensor_scales.at(start, count);
    for (int64_t i = 0; i < count; i += kLanes) {
      const int64_t at = start + i - extremes.first;
      const Chosen chosen = chooser.choose(load<I32>(extremes.low + at),
                                           load<I32>(extremes.high + at), tensor_scale, i);
      store_some(job.scale, start + i, count - i, chosen.scale);
      if (job.zero_point.data) store_some(job.zero_point, start + i, count - i, chosen.zero_point);
    }
  });
}

}  // namespace jaxquant::JQ_BUILD
