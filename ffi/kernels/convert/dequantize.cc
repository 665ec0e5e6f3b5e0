#include "kernels/convert/dequantize.h"

#include "kernels/formats/trellis.h"
#include "kernels/kernels.h"

namespace jaxquant::JQ_BUILD {
namespace {

// Writes the int8 levels of some whole words of trellis codes, and up to a load's worth more.
template <int kBits>
JQ_NOINLINE void decode_trellis(const Stream& codes, Range range, uint8_t* levels) {
  using Levels = OrderedTrellisLevels<kBits>;
  const Levels decoder(codes.format);
  const uint8_t *source = address_of(codes, range.begin), *end = address_of(codes, codes.size);
  for (int64_t i = 0; i < length_of(range); i += Levels::kCodes) {
    const uint8_t* words = source + i * kBits / 8;
    U32 padded;
    if (end - words < int64_t{sizeof padded}) {
      padded = U32{};
      words = static_cast<const uint8_t*>(std::memcpy(&padded, words, end - words));
    }
    store(levels + i, decoder.words(words));
  }
}

}  // namespace

template <bool kHasBias, class Source>
bool Dequantizer::loop(Source source, AffineView affine, View bias, Vectors run) const {
  const Coder reader = source_;
  const Type target = job_.output.format.type;
  const bool fused = job_.fused;
  for (int64_t i = 0; i < run.count; i += kStrip) {
    const int64_t at = run.first + i;
    Strip<F32> y, operand, offset;
    read_strip(reader, source, run, i, y);
    if (is_integer(source) && affine.zero_point) {
      affine.zero_point.at(at, operand);
      JQ_EACH_VECTOR(v) y[v] -= operand[v];
    }
    affine.scale.at(at, operand);
    if (!kHasBias) {
      JQ_EACH_VECTOR(v) y[v] *= operand[v];
    } else {
      bias.at(at, offset);
      JQ_EACH_VECTOR(v) {
        y[v] = fused ? fma(y[v], operand[v], offset[v]) : y[v] * operand[v] + offset[v];
      }
    }
    const F32 sum = (y[0] + y[1]) + (y[2] + y[3]);
    if (__builtin_expect(any(sum != sum), false)) JQ_EACH_VECTOR(v) y[v] = canonical(y[v]);
    write_strip(target_, target, run, i, y);
  }
  return true;
}

void Dequantizer::run(int64_t start, int64_t count, uint8_t* output) {
  const Type type = job_.codes.format.type;
  if (!is_trellis(type)) return run(address_of(job_.codes, start), type, start, count, output);
  alignas(U32) uint8_t levels[kTile + kTrellisWord + OrderedTrellisLevels<2>::kCodes];
  const Range words = {start - start % kTrellisWord, ceil_to(start + count, kTrellisWord)};
  with_one_of<2, 3, 4>(bits_of(type),
                       [&](auto bits) { decode_trellis<bits>(job_.codes, words, levels); });
  run(levels + (start - words.begin), kS8, start, count, output);
}

void Dequantizer::run(const uint8_t* codes, Type from, int64_t start, int64_t count,
                      uint8_t* output) {
  const Type to = job_.output.format.type;
  const AffineView affine = affine_.at(start, count);
  const View bias = bias_.at(start, count);
  in_whole_vectors<kStrip>(codes, from, output, to, count, [&](Vectors run) {
    const auto with_bias = [&](auto source) { return loop<true>(source, affine, bias, run); };
    const auto without = [&](auto source) { return loop<false>(source, affine, bias, run); };
    if (bias) {
      if (!if_hot<kS8, kU8, kU4, kS32>(from, with_bias)) with_bias(from);
    } else if (!if_hot<kS8, kU8, kS4, kU4, kS5, kF4, kCodebook4, kF8, kF6, kS16, kU16, kS32>(
                   from, without)) {
      without(from);
    }
  });
}

void dequantize(const DequantizeJob& job, Range range) {
  Dequantizer dequantizer(job);
  for_each_tile(range, dequantizer.best_tile(), job.codes.ragged_row,
                [&](int64_t start, int64_t count) {
                  dequantizer.run(start, count, address_of(job.output, start));
                });
}

}  // namespace jaxquant::JQ_BUILD
