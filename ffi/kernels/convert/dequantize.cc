#include "kernels/convert/dequantize.h"

#include "kernels/kernels.h"

namespace jaxquant::JQ_BUILD {

template <bool kHasBias, class Source, class Target>
bool Dequantizer::loop(Source source, Target target, AffineView affine, View bias,
                       Vectors run) const {
  const Coder reader = source_, writer = target_;
  const bool fused = job_.fused;
  for (int64_t i = 0; i < run.count; i += kLanes) {
    const int64_t at = run.first + i;
    run.prefetch_input(source, i);
    F32 level = reader.read(source, run.input, i);
    if (is_integer(source) && affine.zero_point) level -= affine.zero_point.at(at);
    const F32 scale = affine.scale.at(at);
    const F32 y = !kHasBias ? level * scale
                  : fused   ? fma(level, scale, bias.at(at))
                            : level * scale + bias.at(at);
    writer.write(target, run.output, i, y);
  }
  return true;
}

void Dequantizer::run(int64_t start, int64_t count, uint8_t* output) {
  const Type from = job_.codes.format.type, to = job_.output.format.type;
  const AffineView affine = affine_.at(start, count);
  const View bias = bias_.at(start, count);
  in_whole_vectors(address_of(job_.codes, start), from, output, to, count, [&](Vectors run) {
    const auto with_bias = [&](auto source, auto target) {
      return loop<true>(source, target, affine, bias, run);
    };
    const auto without = [&](auto source, auto target) {
      return loop<false>(source, target, affine, bias, run);
    };
    const auto to_any_float = [&](auto body) {
      return [=](auto source) {
        return if_hot<kF32, kBF16, kF16>(to, [&](auto target) { return body(source, target); });
      };
    };
    if (bias) {
      if (!if_hot<kS8, kU8, kS32>(from, to_any_float(with_bias))) with_bias(from, to);
    } else if (!if_hot<kS8, kU8, kS4, kU4, kF4, kCodebook4, kF8, kF6, kS16, kU16, kS32>(
                   from, to_any_float(without))) {
      without(from, to);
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
