#include "kernels/convert/quantize.h"

#include "kernels/convert/random.h"
#include "kernels/kernels.h"

namespace jaxquant::JQ_BUILD {
namespace {

struct Quantizer {
  Coder values, codes;
  IntegerRange range;
  const CodebookTables* codebook;
  Table edges;  // The first 16 of the codebook's.
  AffineView affine;
  const uint32_t* random;
  const float* tangent;
};

// Everything that an output may be made of. The compiler drops what a loop does not use.
struct Quantized {
  I32 codes, inside;
  F32 level, scaled;
};

JQ_INLINE Quantized to_integer(const Quantizer& q, Type type, Formula formula, F32 v, F32 whole,
                               F32 zero_point) {
  const F32 zero_code = formula == Formula::kMinMax ? F32{} : zero_point;
  const F32 unclamped = formula == Formula::kFused ? whole : whole + zero_code;
  const F32 number = whole == whole ? unclamped : zero_code;
  const I32 codes = q.range.saturate(type, number);
  return {codes, q.range.contains(unclamped), to_float(codes) - zero_code,
          formula == Formula::kFused ? v - zero_point : v};
}

// A binary search for the number of edges under `v`.
JQ_INLINE I32 nearest_entry(const Quantizer& q, Type type, F32 v) {
  I32 index = {};
  if (bits_of(type) <= 4) {
    JQ_UNROLL for (int step = 8; step > 0; step /= 2) index =
        v > look_up(q.edges, index + (step - 1)) ? index + step : index;
  } else {
    for (int step = 1 << (bits_of(type) - 1); step > 0; step /= 2) {
      index = v > gather(q.codebook->upper_edges, index + (step - 1)) ? index + step : index;
    }
  }
  return index;
}

JQ_INLINE Quantized quantized(const Quantizer& q, Type type, Formula formula, Rounding mode,
                              Output kind, F32 x, F32 scale, int64_t at) {
  const F32 zero_point =
      is_integer(type) && q.affine.zero_point ? q.affine.zero_point.at(at) : F32{};
  const U32 random = random_for(mode, q.random, at);
  const F32 v = scaled(formula, x, scale, zero_point);
  if (is_integer(type)) return to_integer(q, type, formula, v, round(mode, v, random), zero_point);

  const bool is_codebook = codec_of(type) == Codec::kCodebook;
  const Minifloat& format = q.codes.minifloat();
  Quantized result = {I32{}, I32{}, F32{}, v};
  if (kind >= Output::kInside) {
    result.inside = is_codebook ? (v > q.codebook->floor) & (v <= q.codebook->ceiling)
                                : format.is_inside(v, mode, random);
    if (kind != Output::kScaleTangent) return result;
  }
  result.codes = is_codebook ? nearest_entry(q, type, zero_if_nan(v))
                             : format.encode(v, mode, Overflow::kSaturate, random);
  if (kind != Output::kCodes) result.level = q.codes.value_of(type, result.codes);
  return result;
}

template <class Source, class Codes, class Method, class Mode, class Kind>
JQ_NOINLINE bool quantize_loop(const Quantizer& quantizer, Source source, Codes type,
                               Method formula, Mode mode, Kind kind, Vectors run) {
  const Quantizer q = quantizer;
  for (int64_t i = 0; i < run.count; i += kLanes) {
    run.prefetch_input(source, i);
    const F32 x = q.values.read(source, run.input, i), scale = q.affine.scale.at(run.first + i);
    const Quantized result = quantized(q, type, formula, mode, kind, x, scale, run.first + i);
    if (kind == Output::kCodes) {
      store_codes(type, run.output, i, result.codes);
    } else if (kind == Output::kValues) {
      q.values.write(source, run.output, i, x == x ? result.level * scale : x);
    } else if (kind == Output::kLevels) {
      store(run.output + 4 * i, canonical(result.level));
    } else if (kind == Output::kInside) {
      store_codes(kBool, run.output, i, -result.inside);
    } else {
      prefetch(q.tangent, (run.first + i + kTile) * sizeof(float));
      const F32 tangent = load<F32>(q.tangent + run.first + i);
      store(run.output + 4 * i,
            kind == Output::kInputTangent
                ? (result.inside ? tangent : F32{})
                : (result.inside ? result.level - result.scaled : result.level) * tangent);
    }
  }
  return true;
}

void quantize_vectors(const Quantizer& q, const QuantizeJob& job, Vectors run) {
  using Divide = Known<Formula::kDivide>;
  using NearestEven = Known<Rounding::kNearestEven>;
  using Stochastic = Known<Rounding::kStochastic>;
  const bool is_usual = job.formula == Divide::value && job.rounding == NearestEven::value;
  const Type from = job.input.format.type, to = job.codes.type;

  const bool was_hot =
      if_hot<kS8, kU8, kS4, kU4, kF8, kF6, kF4, kCodebook4, kS16, kU16>(to, [&](auto type) {
        const auto usual = [&](auto source, auto kind) {
          return quantize_loop(q, source, type, Divide{}, NearestEven{}, kind, run);
        };
        const auto stochastic = [&](auto kind) {
          return quantize_loop(q, Known<kF32>{}, type, Divide{}, Stochastic{}, kind, run);
        };
        const bool is_stochastic =
            job.formula == Divide::value && job.rounding == Stochastic::value && from == kF32;
        if (is_stochastic && if_hot<Output::kCodes, Output::kValues>(job.kind, stochastic))
          return true;
        if (!is_usual) {
          return from == kF32 &&
                 quantize_loop(q, Known<kF32>{}, type, job.formula, job.rounding, job.kind, run);
        }
        if constexpr (!is_integer(decltype(type)::value)) {
          const bool was_forward =
              if_hot<Output::kCodes, Output::kValues>(job.kind, [&](auto kind) {
                return if_hot<kF32, kBF16, kF16>(from,
                                                 [&](auto source) { return usual(source, kind); });
              });
          if (was_forward) return true;
        }
        return from == kF32 && if_hot<Output::kInputTangent, Output::kScaleTangent>(
                                   job.kind, [&](auto kind) { return usual(Known<kF32>{}, kind); });
      });
  if (!was_hot) quantize_loop(q, from, to, job.formula, job.rounding, job.kind, run);
}

const float* readable_in_vectors(const Stream& floats, int64_t start, int64_t count, float* copy) {
  if (count % kWholeBytes == 0) return reinterpret_cast<const float*>(address_of(floats, start));
  read_floats(floats, start, count, copy);
  return copy;
}

}  // namespace

void quantize(const QuantizeJob& job, Range range) {
  if (rounds_to_nearest_integers(job)) return quantize_to_nearest_integers(job, range);
  const CodebookTables* codebook = job.codes.codebook;
  Quantizer q = {Coder(job.input.format),
                 Coder(job.codes),
                 IntegerRange(job.codes),
                 codebook,
                 codebook ? load<Table>(codebook->upper_edges) : Table{},
                 {},
                 nullptr,
                 nullptr};
  AffineBroadcaster affine(job.affine);
  RandomBits random(job.random);
  alignas(F32) float padded_tangent[kTile];
  for_each_tile(range, affine.best_tile(), job.output.ragged_row,
                [&](int64_t start, int64_t count) {
                  q.affine = affine.at(start, count);
                  q.random = random.at(start, count);
                  if (job.tangent.data)
                    q.tangent = readable_in_vectors(job.tangent, start, count, padded_tangent);
                  in_whole_vectors(address_of(job.input, start), job.input.format.type,
                                   address_of(job.output, start), job.output.format.type, count,
                                   [&](Vectors run) { quantize_vectors(q, job, run); });
                });
}

}  // namespace jaxquant::JQ_BUILD
