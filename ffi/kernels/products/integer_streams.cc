// A row or two of int8 inputs, times (N, K) weights that are unpacked in registers.

#include "kernels/products/integers.h"

namespace jaxquant::JQ_BUILD {
namespace {

template <class Levels, class Dot, bool kScaled>
struct RowStream {
  using Sum = std::conditional_t<kScaled, F32, U32>;
  using Step = IntegerStep<Levels::kQuads * Dot::kParts>;
  static constexpr int kCodes = Levels::kCodes, kBytes = Levels::kBytes;

  Levels levels;

  JQ_INLINE Sum add(Sum total, const uint8_t* codes, const Step& step, Staged staged,
                    int64_t at) const {
    const U32 bytes = levels.bytes(codes);
    U32 sum = {};
    JQ_UNROLL for (int i = 0; i < Levels::kQuads * Dot::kParts; ++i) {
      sum = Dot::add(sum, Dot::weights(levels.quad(bytes, i / Dot::kParts), i % Dot::kParts),
                     step.x[i]);
    }
    sum = Dot::widened(sum) + step.start;
    if (staged.zero_points)
      sum -= U32(to_int(step.blocks.pick(staged.zero_points + at))) * step.sum;
    if constexpr (kScaled) {
      return multiply_add(to_float(I32(sum)) * step.scale, step.blocks.pick(staged.scales + at),
                          total);
    } else {
      return total + sum;
    }
  }
};

}  // namespace

void stream_integer_rows(const ProductJob& job, const Task& task, Scratch& scratch, Totals totals) {
  const IntegerInputs inputs(job);
  const auto run = [&](const auto& stream) {
    stream_rows(job, task, stream, inputs.steps(task.rows.begin - job.prepared_rows.begin),
                inputs.step_bytes(), scratch, totals);
  };
  Bytewise(job.weights).dispatch([&](auto levels, auto dot) {
    using Levels = decltype(levels);
    using Dot = decltype(dot);
    is_one_block(job) ? run(RowStream<Levels, Dot, false>{levels})
                      : run(RowStream<Levels, Dot, true>{levels});
  });
}

}  // namespace jaxquant::JQ_BUILD
