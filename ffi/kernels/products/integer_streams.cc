// A few rows of int8 inputs, times weights that are unpacked in registers.

#include "kernels/products/integers.h"

namespace jaxquant::JQ_BUILD {
namespace {

// A trellis has no zero points, nor a bias as signed bytes. Its loop needs the registers.
template <class Levels>
constexpr bool kIsSymmetric = std::is_same_v<Levels, TrellisBytes<Levels::kBits>>;

template <class Levels, class Dot, bool kScaled>
struct RowStream {
  using Sum = std::conditional_t<kScaled, F32, U32>;
  using Step = IntegerStep<Levels::kQuads * Dot::kParts>;
  static constexpr int kCodes = Levels::kCodes, kBytes = Levels::kBytes;
  static constexpr int kInputs = 1, kStreams = kStreamedSums;

  Levels levels;

  JQ_INLINE void add(Sum (&totals)[kStreams][1], const Loads<kStreams>& loads,
                     const Step* const (&steps)[1]) const {
    const Step& step = *steps[0];
    U32 sums[kStreams];
    JQ_UNROLL for (int s = 0; s < kStreams; ++s) {
      const auto bytes = levels.bytes(loads.codes(s));
      U32 sum = kIsSymmetric<Levels> && !Dot::kTakesUnsigned ? U32{} : step.start;
      JQ_UNROLL for (int i = 0; i < Levels::kQuads * Dot::kParts; ++i) {
        sum = Dot::add(sum, Dot::weights(levels.quad(bytes, i / Dot::kParts), i % Dot::kParts),
                       step.x[i]);
      }
      sums[s] = Dot::widened(sum);
    }
    if (!kIsSymmetric<Levels> && loads.to_zero_points) {
      JQ_UNROLL for (int s = 0; s < kStreams; ++s) {
        const F32 zero_point = gather_adjacent(loads.scales[s] + loads.to_zero_points, step.blocks);
        sums[s] -= U32(to_int(zero_point)) * step.sum;
      }
    }
    JQ_UNROLL for (int s = 0; s < kStreams; ++s) {
      if constexpr (kScaled) {
        totals[s][0] = multiply_add(to_float(I32(sums[s])) * step.scale,
                                    gather_adjacent(loads.scales[s], step.blocks), totals[s][0]);
      } else {
        totals[s][0] += sums[s];
      }
    }
  }
};

// One segment of (K, N) weights, and one row of inputs. Lanes run along N.
struct Pass {
  Range k, outputs;
  Staged staged;
  const uint32_t* inputs;
  Segment segment;
};

template <class Dot, class Levels>
JQ_NOINLINE void add_pass(const Levels& shared, Codes codes, Pass pass, Totals totals,
                          int64_t row) {
  constexpr int kQuads = Levels::kQuads;
  const Levels levels = shared;
  const int64_t quads = ceil_div(length_of(pass.k), 4), outputs = length_of(pass.outputs);
  const Range bytes = Levels::bytes_of(pass.outputs);
  RowPrefetcher next_pass = codes.prefetcher(pass.k.end, bytes);
  U32 buffer[kStreamedRows];
  for (int64_t n = 0; n < outputs; n += Levels::kCodes) {
    Column column =
        codes.column(pass.k.begin, 4 * quads, bytes.begin + n * Levels::kBits / 8, buffer);
    U32 sums[4][kQuads];
    JQ_UNROLL for (auto& some : sums) {
      JQ_UNROLL for (U32& sum : some) sum = splat(pass.segment.start);
    }
    _Pragma("GCC unroll 1") for (int64_t q = 0; q < quads; ++q) {
      next_pass.fetch(4 * Levels::kBytes);
      decltype(levels.bytes(nullptr)) rows[4];
      JQ_UNROLL for (auto& bytes : rows) bytes = levels.bytes(column.next());
      stack_rows(rows);
      JQ_UNROLL for (int part = 0; part < Dot::kParts; ++part) {
        const U32 x = splat(pass.inputs[q * Dot::kParts + part]);
        JQ_UNROLL for (int i = 0; i < 4 * kQuads; ++i) {
          U32& sum = sums[i / kQuads][i % kQuads];
          sum = Dot::add(sum, Dot::weights(levels.quad(rows[i / kQuads], i % kQuads), part), x);
        }
      }
    }
    JQ_UNROLL for (int i = 0; i < 4; ++i) {
      interleave(sums[i]);
      JQ_UNROLL for (int j = 0; j < kQuads; ++j) {
        const int64_t output = n + (i * kQuads + j) * kLanes;
        if (output < outputs)
          add_segment(finished<Dot>(sums[i][j], pass.segment), pass.segment, pass.staged, output,
                      totals.at(row, output));
      }
    }
  }
}

}  // namespace

void stream_integer_rows(const ProductJob& job, const Task& task, Scratch& scratch, Totals totals) {
  const IntegerInputs inputs(job);
  const auto run = [&](const auto& stream) {
    stream_rows(job, task, stream, inputs.steps(task.rows.begin - job.prepared_rows.begin),
                inputs.step_bytes(), scratch, totals);
  };
  ByteDecoder(job).dispatch<true>([&](auto levels, auto dot) {
    using Levels = decltype(levels);
    using Dot = decltype(dot);
    is_one_block(job) ? run(RowStream<Levels, Dot, false>{levels})
                      : run(RowStream<Levels, Dot, true>{levels});
  });
  add_offsets(job, task, {0, job.k}, scratch, totals);
}

void stream_integer_columns(const ProductJob& job, const Task& task, Range part, Scratch& scratch,
                            Totals totals) {
  const IntegerInputs inputs(job);
  const Codes codes(job.weights, task.matrix);
  const ByteDecoder decoder(job);
  Parameters parameters(job.weights, task.matrix, scratch);
  const int64_t segment = job.schedule.segment;
  Pass pass = {{}, task.outputs, {}, nullptr, {}};
  for (int64_t k = part.begin, block_end = 0; k < part.end; k += segment) {
    pass.k = {k, min(k + segment, part.end)};
    if (k >= block_end) {
      const Range block = blocks_of({k, k + 1}, job.weights.k_block);
      pass.staged = parameters.by_output(block, task.outputs);
      block_end = block.end * job.weights.k_block;
      if (is_one_block(job)) pass.staged.scales = nullptr;
    }
    const int64_t kc_index = quotient(k, job.schedule.kc), offset = k - kc_index * job.schedule.kc;
    for (int64_t row = 0; row < totals.rows; ++row) {
      const int64_t prepared = task.rows.begin - job.prepared_rows.begin + row;
      pass.segment = inputs.segments(kc_index, prepared)[quotient(offset, segment)];
      decoder.dispatch([&](const auto& levels, auto dot) {
        using Dot = decltype(dot);
        pass.inputs = inputs.packed(kc_index, prepared) + offset / 4 * Dot::kParts;
        add_pass<Dot>(levels, codes, pass, totals, row);
      });
    }
  }
  add_offsets(job, task, part, scratch, totals);
}

}  // namespace jaxquant::JQ_BUILD
