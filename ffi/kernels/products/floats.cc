#include "kernels/products/floats.h"

namespace jaxquant::JQ_BUILD {
namespace {

int run_of(const ProductJob& job) { return JQ_BUILD::run_of(bits_of(job.weights.format.type)); }

Schedule schedule(const ProductJob& job) {
  const Weights& weights = job.weights;
  const int run = run_of(job);
  Schedule chosen = {Loop::kPanels, kStreamedRows, kKCWords, FloatInputs::packed_bytes(job), job.k};
  if (job.inputs.pixels) chosen.loop = Loop::kDepthwise;
  const bool prefers_panels = job.m > (shares_decoding(bits_of(weights.format.type)) ? 8 : 3);
  if (job.inputs.pixels || prefers_panels || !has_fast_levels(weights.format.type)) return chosen;
  if (can_stream_rows(weights, run)) {
    chosen.loop = Loop::kStreamRows;
    const int64_t bytes = ceil_div(job.k, run * kLanes) * (sizeof(I32) + run * sizeof(F32));
    chosen.prepared_row_bytes += bytes;
  } else if (weights.is_kn && (has_tall_blocks(weights) || runs_fit_blocks(weights, run))) {
    chosen.loop = Loop::kStreamColumns;
    chosen.part = part_for(job, chosen.segment);
  }
  return chosen;
}

template <class Source>
JQ_NOINLINE bool pack_inputs(const ProductJob& job, Source type, Range rows) {
  const FloatInputs inputs(job);
  const Coder coder(job.inputs.format);
  const int64_t length = job.k;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const int64_t start = (job.prepared_rows.begin + row) * length;
    const float* scales = job.inputs.scales;
    const float scale = scales ? scales[job.prepared_rows.begin + row] : 1;
    for (int64_t k = 0; k < length; k += kLanes) {
      const int64_t byte = (start + k) * (bits_of(type) / 8);
      const F32 x = coder.read(type, readable_at(job.inputs.values, byte), 0);
      store(inputs.at(row, k), first_lanes(x * scale, length - k));
    }
  }
  return true;
}

template <int kRun>
void fill_steps(const ProductJob& job, int64_t row) {
  const FloatInputs inputs(job);
  auto* step = reinterpret_cast<FloatStep<kRun>*>(inputs.steps(row));
  BlockCursor cursor({0, job.k}, job.weights.column_block, kRun);
  for (int64_t k = 0; k < job.k; ++step) {
    step->blocks = cursor.next();
    for (int i = 0; i < kRun; ++i, k += kLanes)
      step->x[i] = k < job.k ? load<F32>(inputs.at(row, k)) : F32{};
    deinterleave(step->x);
  }
}

void sum_blocks(const ProductJob& job, int64_t row) {
  const FloatInputs inputs(job);
  float* sums = cleared_block_sums(job, row);
  for (int64_t k = 0; k < job.k; ++sums) {
    float sum = 0;
    for (const int64_t end = min(k + job.weights.k_block, job.k); k < end; ++k)
      sum += *inputs.at(row, k);
    *sums = sum;
  }
}

void prepare(const ProductJob& job, Range rows) {
  if (job.schedule.loop == Loop::kDepthwise) return;
  const auto fill = [&](auto type) { return pack_inputs(job, type, rows); };
  if (!if_hot<kF32, kBF16, kF16>(job.inputs.format.type, fill)) fill(job.inputs.format.type);
  if (job.schedule.loop == Loop::kPanels) return;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    if (is_present(job.weights.offset)) sum_blocks(job, row);
    if (job.schedule.loop == Loop::kStreamRows)
      with_one_of<4, 8, 16>(run_of(job), [&](auto run) { fill_steps<run>(job, row); });
  }
}

JQ_INLINE I32 is_finite(F32 v) { return magnitude_bits(v) < kInfinityBits; }

bool are_finite(Totals totals, int64_t outputs) {
  I32 finite = splat(-1);
  for (int64_t row = 0; row < totals.rows; ++row) {
    for (int64_t n = 0; n < outputs; n += kLanes)
      finite &= is_finite(first_lanes(load<F32>(totals.at(row, n)), outputs - n));
  }
  return reduce_max(finite) < 0;
}

void sum_part(const ProductJob& job, const Task& task, int64_t part, Scratch& scratch) {
  stream_float_columns(job, task, range_of_part(job, part), scratch,
                       Totals::cleared(totals_of_part(job, task, part), task));
}

void multiply(const ProductJob& job, const Task& task, Scratch& scratch) {
  const Totals totals = Totals::cleared(scratch.totals[0], task);
  const Loop loop = job.schedule.loop;
  const bool by_panels = loop == Loop::kPanels || loop == Loop::kDepthwise;
  if (job.schedule.part < job.k) {
    add_parts<F32>(job, task, totals);
  } else if (loop == Loop::kStreamColumns) {
    stream_float_columns(job, task, {0, job.k}, scratch, totals);
  } else {
    (by_panels ? multiply_float_panels : stream_float_rows)(job, task, scratch, totals);
  }
  if (by_panels || are_finite(totals, length_of(task.outputs)))
    return write_results(job, task, totals, [](int64_t, int64_t, F32 total) { return total; });

  // Finite sums stay as they are, or they would depend on which others share their task.
  const Totals again = Totals::cleared(scratch.totals[1], task);
  multiply_float_panels(job, task, scratch, again);
  write_results(job, task, totals, [&](int64_t row, int64_t n, F32 total) {
    return is_finite(total) ? total : load<F32>(again.at(row, n));
  });
}

}  // namespace

extern const ProductKernels kFloatProduct;
const ProductKernels kFloatProduct = {schedule, prepare, sum_part, multiply, nullptr, nullptr};

}  // namespace jaxquant::JQ_BUILD
