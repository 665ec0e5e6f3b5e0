#include "kernels/convert/random.h"
#include "kernels/formats/codec.h"
#include "kernels/formats/integers.h"
#include "kernels/kernels.h"

namespace jaxquant::JQ_BUILD {
namespace {

struct Caster {
  Coder source, target;
  IntegerRange range;
  Overflow overflow;
  const uint32_t* random;
};

// A 32-bit integer rounded to the target's precision. float32 then holds it exactly, so that it is
// rounded only once.
JQ_INLINE F32 round_wide_integer(Type source, I32 codes, int mantissa_bits, Rounding mode,
                                 U32 random) {
  const I32 negative = source == kS32 ? codes >> 31 : I32{};
  const U32 magnitude = U32(codes ^ negative) - U32(negative);
  const auto top = I32(magnitude >> 8);
  const I32 exponent =
      (I32(top == 0 ? to_float(I32(magnitude)) : to_float(top) * 0x1p8f) >> 23) - 127;
  const auto dropped = U32(max(exponent - mantissa_bits, I32{}));
  const U32 whole = magnitude >> dropped, fraction = magnitude << 1 << (31 - dropped);
  const I32 away = rounds_away(mode, negative, whole, fraction, fraction != 0, random);
  return with_sign_of(F32(negative), to_float(I32(whole) - away) * F32((dropped + 127) << 23));
}

JQ_INLINE I32 to_integer(const Caster& c, Type source, Type target, Rounding mode,
                         const uint8_t* input, int64_t i, U32 random) {
  if (is_integer(source)) {
    const I32 codes = load_codes(source, input, i);
    return c.overflow == Overflow::kWrap ? codes : c.range.saturate(source, codes);
  }
  const F32 whole = round(mode, c.source.read(source, input, i), random);
  return c.overflow == Overflow::kWrap ? wrap_to_int(whole)
                                       : c.range.saturate(target, zero_if_nan(whole));
}

JQ_INLINE void store_as_float(const Caster& c, Type source, Type target, Rounding mode, Vectors run,
                              int64_t i, U32 random) {
  const Minifloat& format = c.target.minifloat();
  const bool nearest = mode == Rounding::kNearestEven;
  const bool is_wide_integer = is_integer(source) && bits_of(source) == 32;
  F32 v = is_wide_integer && !(nearest && target == kF32)
              ? round_wide_integer(source, load_codes(source, run.input, i), format.mantissa_bits(),
                                   mode, random)
              : c.source.read(source, run.input, i);

  if (target != kF32 && !(nearest && (target == kF16 || target == kBF16))) {
    return store_codes(target, run.output, i, format.encode(v, mode, c.overflow, random));
  }
  if (c.overflow == Overflow::kSaturate) {
    const auto largest = F32(splat(format.largest_bits()));
    v = abs(v) > largest ? with_sign_of(v, largest) : v;
  }
  c.target.write(target, run.output, i, v);
}

template <class Source, class Target, class Mode>
JQ_NOINLINE bool cast_loop(const Caster& caster, Source source, Target target, Mode mode,
                           Vectors run) {
  const Caster c = caster;
  for (int64_t i = 0; i < run.count; i += kLanes) {
    run.prefetch_input(source, i);
    const U32 random = random_for(mode, c.random, run.first + i);
    if (is_integer(target)) {
      store_codes(target, run.output, i, to_integer(c, source, target, mode, run.input, i, random));
    } else if (target == kBool) {
      store_codes(kBool, run.output, i, -(c.source.read(source, run.input, i) != 0));
    } else {
      store_as_float(c, source, target, mode, run, i, random);
    }
  }
  return true;
}

void cast_vectors(const Caster& caster, const CastJob& job, Vectors run) {
  const Type from = job.input.format.type, to = job.output.format.type;
  const bool was_hot =
      if_hot<kF32, kBF16, kF16, kF8, kS8, kU8, kS16, kU16, kS32>(from, [&](auto source) {
        return if_hot<kF32, kBF16, kF16, kF8, kF4, kS8, kU8, kS16, kU16, kS32>(
            to, [&](auto target) {
              constexpr auto kUsual = is_integer(decltype(target)::value) ? Rounding::kTowardZero
                                                                          : Rounding::kNearestEven;
              if (job.rounding == kUsual)
                return cast_loop(caster, source, target, Known<kUsual>{}, run);
              if constexpr (decltype(source)::value == kF32)
                return cast_loop(caster, source, target, job.rounding, run);
              return false;
            });
      });
  if (!was_hot) cast_loop(caster, from, to, job.rounding, run);
}

}  // namespace

void cast(const CastJob& job, Range range) {
  const Format &source = job.input.format, &target = job.output.format;
  Caster caster = {Coder(source), Coder(target), IntegerRange(target), job.overflow, nullptr};
  RandomBits random(job.random);
  const int64_t tile = job.random.words ? kTile : INT64_MAX;
  for_each_tile(range, tile, 0, [&](int64_t start, int64_t count) {
    caster.random = random.at(start, count);
    in_whole_vectors(address_of(job.input, start), source.type, address_of(job.output, start),
                     target.type, count, [&](Vectors run) { cast_vectors(caster, job, run); });
  });
}

}  // namespace jaxquant::JQ_BUILD
