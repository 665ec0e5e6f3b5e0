// Rounding to the nearest integer code, in strips and mostly without dividing.
//
// Let v be the float that a formula rounds, with the zero point z added exactly. Its code is
// floor(v + 1/2), unless v is a tie. With the scale s, one fma estimates that sum in fixed point,
// with 16 bits after the point:
//
//   n = trunc(fma(x, 2^16 / s, 2^16 (z + 1/2) + 4))
//
// Take codes of up to 8 bits, with both z and v in their range. Then |x / s| < 256, and rounding a
// float of that size, or one of its factors, moves it by less than 2^-16: one unit of n. The
// estimate's reciprocal is one such rounding, and the formula adds another: its quotient, or its
// product with that same reciprocal. The fma adds at most 1/2 and trunc less than 1. So
//
//   |n - 4 - 2^16 (v + 1/2)| < 4.
//
// If n's fraction is at least 8, then v + 1/2 lies strictly between n >> 16 and the next integer.
// So v is no tie, and n >> 16 is its code under every formula and both rules for ties. A v out of
// range has half a step to spare, and is clamped either way. Underflow adds at most 2^-149.
//
// A strip with a smaller fraction in any lane goes through the formula itself, which with 16 lanes
// is one in 128. NaN and overflow count as such fractions, and NaN is what is staged for a zero
// point out of range, or a scale whose reciprocal may not be normal.

#include "kernels/convert/quantize.h"

namespace jaxquant::JQ_BUILD {
namespace {

constexpr int kFractionBits = 16, kOne = 1 << kFractionBits, kMargin = 4;

// The operands of the estimate's fma, for each group of a tile.
class Estimator {
 public:
  // Whether to estimate. A reciprocal for each element pays only if other tiles share it.
  JQ_INLINE bool stage(const Format& codes, AffineView affine, bool has_repeated, int64_t count) {
    if (!kIsVector || bits_of(codes.type) > 8) return false;
    if (has_repeated && is_staged_) return true;
    const auto [scale, zero_point] = affine;
    shift_ = min(scale.shift, zero_point.shift);
    is_staged_ = has_repeated || shift_ != View::kPerElement;
    if (!is_staged_) return false;

    const auto nan = F32(splat(kNanBits));
    const auto low = float(min<int64_t>(codes.low, 0)), high = float(codes.high);
    combine(scale, zero_point, count, factors_, [&](F32 s, F32) JQ_INLINE_LAMBDA {
      const I32 is_moderate = (abs(s) >= 0x1p-100f) & (abs(s) <= 0x1p100f);
      return float{kOne} / (is_moderate ? s : nan);
    });
    combine(scale, zero_point, count, addends_, [&](F32, F32 z) JQ_INLINE_LAMBDA {
      const I32 is_a_code = (z >= low) & (z <= high);
      return is_a_code ? z * float{kOne} + float{kOne / 2 + kMargin} : nan;
    });
    return true;
  }

  int shift() const { return shift_; }

  // Whether all `codes` are certain. They are not clamped yet.
  JQ_INLINE bool estimate(int shift, int64_t at, const Strip<F32>& x, Strip<I32>& codes) const {
    Strip<F32> factor, addend;
    View{factors_, shift}.at(at, factor);
    View{addends_, shift}.at(at, addend);
    // The fractions are the low halves, so that one instruction finds the least.
    typedef uint16_t Halves __attribute__((vector_size(sizeof(I32))));
    Halves least = {};
    JQ_EACH_VECTOR(v) {
      const I32 n = to_int_or_limit(fma(x[v], factor[v], addend[v]));
      least = v ? min(least, Halves(n)) : Halves(n);
      codes[v] = n >> kFractionBits;
    }
    return !any((I32(least) & (kOne - 2 * kMargin)) == 0);
  }

 private:
  bool is_staged_ = false;
  int shift_ = 0;
  alignas(F32) float factors_[kTile], addends_[kTile];
};

struct Quantizer {
  explicit Quantizer(const QuantizeJob& job)
      : job(job), values(job.input.format), range(job.codes) {}

  const QuantizeJob& job;
  Coder values;
  IntegerRange range;
  AffineView affine;
  Estimator estimator;
};

JQ_INLINE void apply_formula(Formula formula, Rounding mode, const IntegerRange& range,
                             const Strip<F32>& x, const Strip<F32>& scale,
                             const Strip<F32>& zero_point, Strip<I32>& codes) {
  JQ_EACH_VECTOR(v) {
    const F32 real = scaled(formula, x[v], scale[v], zero_point[v]);
    const F32 whole = mode == Rounding::kNearestEven ? round_even(real) : round_away(real);
    const F32 code = formula == Formula::kFused ? (whole == whole ? whole : zero_point[v])
                                                : zero_if_nan(whole) + zero_point[v];
    codes[v] = to_int(range.clamped(code));
  }
}

template <bool kEstimates, Output kKind>
JQ_NOINLINE void quantize_strips(const Quantizer& q, Vectors run) {
  const Type source = q.job.input.format.type;
  const Formula formula = q.job.formula;
  const Rounding mode = q.job.rounding;
  const bool is_usual = formula == Formula::kDivide && mode == Rounding::kNearestEven;
  const int bits = bits_of(q.job.codes.type), shift = q.estimator.shift();
  const auto low = int32_t(q.job.codes.low), high = int32_t(q.job.codes.high);
  const IntegerRange range = q.range;
  const AffineView affine = q.affine;

  for (int64_t i = 0; i < run.count; i += kStrip) {
    const int64_t at = run.first + i;
    Strip<F32> x, scale, zero_point;
    Strip<I32> codes;
    with_value_type(source,
                    [&](auto type) JQ_INLINE_LAMBDA { read_strip(q.values, type, run, i, x); });
    const bool is_estimated =
        kEstimates && __builtin_expect(q.estimator.estimate(shift, at, x, codes), true);
    if (kKind == Output::kValues || !is_estimated) {
      affine.scale.at(at, scale);
      affine.zero_point.at(at, zero_point);
    }
    if (!kEstimates && is_usual) {
      apply_formula(Formula::kDivide, Rounding::kNearestEven, range, x, scale, zero_point, codes);
    } else if (!is_estimated) {
      apply_formula(formula, mode, range, x, scale, zero_point, codes);
    }

    if (kKind == Output::kValues) {
      Strip<F32> y;
      JQ_EACH_VECTOR(v) {
        const I32 code = kEstimates ? clamp(codes[v], splat(low), splat(high)) : codes[v];
        y[v] = (to_float(code) - zero_point[v]) * scale[v];
      }
      if (!is_estimated) JQ_EACH_VECTOR(v) y[v] = canonical(x[v] == x[v] ? y[v] : x[v]);
      write_strip(q.values, source, run, i, y);
    } else if (!kEstimates && bits == 16) {
      JQ_EACH_VECTOR(v) store_16(run.output + 2 * (i + v * kLanes), codes[v]);
    } else {
      store_byte_codes(bits, run.output, i, clamp_to_bytes(codes, low, high));
    }
  }
}

template <Output kKind>
void quantize_tiles(const QuantizeJob& job, Range range) {
  Quantizer q(job);
  AffineBroadcaster parameters(job.affine);
  for_each_tile(
      range, parameters.best_tile(), job.output.ragged_row, [&](int64_t start, int64_t count) {
        const AffineView affine = parameters.at(start, count);
        q.affine = {affine.scale, affine.zero_point.or_zero()};
        const bool estimates =
            q.estimator.stage(job.codes, q.affine, parameters.has_repeated(), count);
        const auto loop = estimates ? quantize_strips<true, kKind> : quantize_strips<false, kKind>;
        in_whole_vectors<kStrip>(address_of(job.input, start), job.input.format.type,
                                 address_of(job.output, start), job.output.format.type, count,
                                 [&](Vectors run) { loop(q, run); });
      });
}

}  // namespace

bool rounds_to_nearest_integers(const QuantizeJob& job) {
  return is_integer(job.codes.type) && bits_of(job.codes.type) <= 16 &&
         (job.kind == Output::kCodes || job.kind == Output::kValues) &&
         (job.rounding == Rounding::kNearestEven || job.rounding == Rounding::kNearestAway) &&
         job.formula != Formula::kMinMax;
}

void quantize_to_nearest_integers(const QuantizeJob& job, Range range) {
  if (job.kind == Output::kCodes) return quantize_tiles<Output::kCodes>(job, range);
  quantize_tiles<Output::kValues>(job, range);
}

}  // namespace jaxquant::JQ_BUILD
