// The handlers whose results each depend on one element.

#include "handlers/handlers.h"
#include "handlers/workers.h"

namespace jaxquant {
namespace {

// `packed` is whichever of the job's streams may have padded rows.
template <class Job>
void run(Call& call, void (*kernel)(const Job&, Range), const Job& job, const Stream& packed) {
  Workers(call.pool(), packed.size).run_over(packed, [&](Range range, int) { kernel(job, range); });
}

}  // namespace

void handle_cast(Call& call) {
  const Array input = call.operand(), random = call.operand(), output = call.result();
  require(input && output.type() != kE8M0, "a cast needs a source, and a target that is not e8m0");
  const CastJob job = {input.stream, output.of_shape(input.shape).stream, call.rounding(),
                       call.option<Overflow>("overflow", {"saturate", "wrap", "nonfinite"}),
                       call.random(random, input.shape)};
  run(call, call.build().kernels.cast, job, job.output);
}

QuantizeJob quantize_job(Call& call, const Array& input, const Affine& affine, const Array& random,
                         const Array& output, const Array& tangent) {
  const auto kind = call.option<Output>(
      "output", {"codes", "values", "levels", "inside", "by_input", "by_scale"});
  const Type type = kind == Output::kValues ? input.type() : kind == Output::kInside ? kBool : kF32;
  if (kind > Output::kInside) tangent.of_type({kF32}).of_shape(input.shape);
  return {input.of_values().stream,
          kind == Output::kCodes ? call.codes(output, input.shape)
                                 : output.of_type({type}).of_shape(input.shape).stream,
          call.target_format(),
          affine,
          call.option<Formula>("formula", {"divide", "reciprocal", "fused", "minmax"}),
          call.rounding(),
          kind,
          call.random(random, input.shape),
          kind > Output::kInside ? tangent.stream : Stream{}};
}

static void quantize(Call& call, const Array& tangent) {
  const Array input = call.operand(), scale = call.operand(), zero_point = call.operand(),
              tensor_scale = call.operand();
  const Array random = call.operand(), output = call.result();
  const QuantizeJob job =
      quantize_job(call, input, call.affine(input.shape, scale, zero_point, tensor_scale), random,
                   output, tangent);
  run(call, call.build().kernels.quantize, job, job.output);
}

void handle_quantize(Call& call) { quantize(call, {}); }
void handle_tangent(Call& call) { quantize(call, call.operand()); }

void handle_dequantize(Call& call) {
  const Array data = call.operand(), scale = call.operand(), zero_point = call.operand(),
              tensor_scale = call.operand();
  const Array bias = call.operand(), output = call.result();
  const Shape& shape = output.of_values().shape;
  const DequantizeJob job = {call.codes(data, shape), output.stream,
                             call.affine(shape, scale, zero_point, tensor_scale),
                             parameter_of(bias, shape, call.blocks(shape)), call.flag("fused")};
  run(call, call.build().kernels.dequantize, job, job.codes);
}

void handle_requantize(Call& call) {
  const Array input = call.operand().of_type({kS32});
  const auto words = [&](bool is_optional) {
    Array array = call.operand();
    if (is_optional && !array) return Parameter{};
    array.of_type({kS32});
    array.stream.format = {kF32, 0, 0, 0, 0, 0, Specials::kNone, nullptr};
    return parameter_of(array, input.shape, call.blocks(input.shape));
  };
  const Parameter multiplier = words(false), shift = words(false), zero_point = words(false),
                  bias = words(true);
  const Array output = call.result().of_type({kS8, kU8, kS16, kU16, kS32}).of_shape(input.shape);
  const RequantizeJob job = {
      input.stream,
      output.stream,
      multiplier,
      shift,
      zero_point,
      bias,
      call.option<FixedPointRounding>("rounding", {"double", "single_up", "single_away"})};
  run(call, call.build().kernels.requantize, job, job.output);
}

}  // namespace jaxquant
