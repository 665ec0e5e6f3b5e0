// int32 accumulators to codes. In 64-bit lanes every step is exact.

#include "kernels/convert/broadcast.h"
#include "kernels/kernels.h"

namespace jaxquant::JQ_BUILD {
namespace {

JQ_INLINE I64 wide(int64_t value) { return value - I64{}; }
JQ_INLINE I64 saturated(I64 v) { return clamp(v, wide(INT32_MIN), wide(INT32_MAX)); }
JQ_INLINE I64 shifted_left(I64 v, I64 count) { return I64(U64(v) << U64(count)); }

// v / 2^count to the nearest integer, with ties upward, or downward where the mask says so.
JQ_INLINE I64 shifted_right(I64 v, I64 count, I64 ties_down) {
  const I64 half = shifted_left(wide(1), count) >> 1;
  return (v + max(half + ties_down, I64{})) >> count;
}

JQ_INLINE I64 scaled(FixedPointRounding rounding, I64 a, I64 multiplier, I64 shift) {
  if (rounding == FixedPointRounding::kDouble) {
    const I64 product = widening_product(saturated(shifted_left(a, max(shift, I64{}))), multiplier);
    const I64 high = shifted_right(product, wide(31), I64{});
    return shifted_right(high, max(-shift, I64{}), high >> 63);
  }
  return shifted_right(widening_product(a, multiplier), 31 - shift,
                       rounding == FixedPointRounding::kSingleAway ? a >> 63 : I64{});
}

struct Views {
  View multiplier, shift, zero_point, bias;
};

void requantize_loop(const RequantizeJob& job, Views views, Vectors run) {
  const Format codes = job.output.format;
  const FixedPointRounding rounding = job.rounding;
  for (int64_t i = 0; i < run.count; i += kLanes) {
    const int64_t at = run.first + i;
    const I32 acc = load_codes(kS32, run.input, i),
              bias = views.bias ? I32(views.bias.at(at)) : I32{};
    const I32 multiplier = max(I32(views.multiplier.at(at)), I32{});
    const I32 shift = clamp(I32(views.shift.at(at)), splat(-31), splat(30));
    const I32 zero_point =
        clamp(I32(views.zero_point.at(at)), splat(int32_t(codes.low)), splat(int32_t(codes.high)));

    // Works on the even lanes, which it moves up by 32 bits, or on the odd ones.
    const auto half = [&](int up) JQ_INLINE_LAMBDA {
      const auto lanes = [&](I32 v) { return I64(U64(v) << up) >> 32; };
      const I64 y =
          scaled(rounding, saturated(lanes(acc) + lanes(bias)), lanes(multiplier), lanes(shift));
      return U64(clamp(y + lanes(zero_point), wide(codes.low), wide(codes.high))) << 32 >> up;
    };
    store_codes(codes.type, run.output, i, I32(half(32) | half(0)));
  }
}

}  // namespace

void requantize(const RequantizeJob& job, Range range) {
  Broadcaster multiplier(job.multiplier), shift(job.shift), zero_point(job.zero_point),
      bias(job.bias);
  for_each_tile(range, min(multiplier.best_tile(), bias.best_tile()), 0,
                [&](int64_t start, int64_t count) {
                  const Views views = {multiplier.at(start, count), shift.at(start, count),
                                       zero_point.at(start, count), bias.at(start, count)};
                  in_whole_vectors(address_of(job.input, start), kS32,
                                   address_of(job.output, start), job.output.format.type, count,
                                   [&](Vectors run) { requantize_loop(job, views, run); });
                });
}

}  // namespace jaxquant::JQ_BUILD
