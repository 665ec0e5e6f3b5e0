#include "kernels/products/integers.h"

namespace jaxquant::JQ_BUILD {

Bytewise::Bytewise(const Weights& weights)
    : mapping{},
      bits(bits_of(weights.format.type)),
      by_table(bits == 2 || !is_integer(weights.format.type)) {
  const Type type = weights.format.type;
  if (is_integer(type)) {
    is_narrow = bits <= 4;
    mapping.flip = sign_bits(type);
    mapping.bias = mapping.flip & ((1 << bits) - 1);
    for (int code = 0; code < 4; ++code) mapping.table[code] = uint8_t(code ^ mapping.bias);
    if (bits == 8 && !WideDot::kTakesUnsigned) mapping.flip ^= 0x80808080, mapping.bias -= 128;
    return;
  }
  int32_t lowest = 0, highest = 0;
  for (const int32_t level : weights.levels)
    lowest = min(lowest, level), highest = max(highest, level);
  is_narrow = max(-lowest, highest) <= 15;
  mapping.bias = WideDot::kTakesUnsigned ? -lowest : 0;
  for (int code = 0; code < 16; ++code)
    mapping.table[code] = uint8_t(weights.levels[code] + mapping.bias);
}

namespace {

// The longest that lies within one block of each operand, in whole runs of codes.
int64_t segment_for(const ProductJob& job, int64_t unit, int64_t longest) {
  const auto divides = [&](int64_t segment, int64_t block) {
    return block == job.k || quotient(block, segment) * segment == block;
  };
  int64_t segment = min(longest, min(job.inputs.block, job.weights.k_block) + unit - 1) & -unit;
  while (!divides(segment, job.inputs.block) || !divides(segment, job.weights.k_block))
    segment -= unit;
  return segment;
}

Schedule schedule(const ProductJob& job) {
  Schedule chosen;
  Bytewise(job.weights).dispatch([&](auto levels, auto dot) {
    using Levels = decltype(levels);
    using Dot = decltype(dot);
    // For few rows, a panel of (K, N) weights is one segment deep.
    const bool is_shallow = job.weights.sums_rows && job.m <= kFewRows;
    chosen.segment =
        segment_for(job, max(8, Levels::kRun), is_shallow ? kStreamedRows : Dot::kLongestSegment);
    const int64_t segments = quotient(4 * kSliceWords / Dot::kParts, chosen.segment);
    chosen.slice = segments * chosen.segment;
    int64_t bytes;
    const bool may_stream = job.m <= kMostStreamedInputs && !inputs_have_zero_points(job);
    if (may_stream && can_stream_rows(job, Levels::kRun)) {
      chosen.loop = Loop::kStreamRows;
      bytes = ceil_div(job.k, Levels::kCodes) * sizeof(IntegerStep<Levels::kQuads * Dot::kParts>);
    } else {
      chosen.loop = may_stream && job.weights.sums_rows ? Loop::kStreamColumns : Loop::kPanels;
      bytes = ceil_div(job.k, chosen.slice) *
              (kSliceWords * sizeof(uint32_t) + segments * sizeof(Segment));
    }
    chosen.prepared_row_bytes = IntegerInputs::header_bytes(job) + bytes;
  });
  return chosen;
}

void multiply(const ProductJob& job, const Task& task, Scratch& scratch) {
  const Totals totals = Totals::cleared(scratch.totals[0], task);
  const Loop loop = job.schedule.loop;
  (loop == Loop::kPanels       ? multiply_integer_panels
   : loop == Loop::kStreamRows ? stream_integer_rows
                               : stream_integer_columns)(job, task, scratch, totals);

  const bool has_scales = is_present(job.weights.scale);
  const float* scales =
      has_scales && is_one_block(job)
          ? Parameters(job.weights, task.matrix, scratch).by_output({0, 1}, task.outputs).scales
          : nullptr;
  const IntegerInputs inputs(job);
  const int64_t first_row = task.rows.begin - job.prepared_rows.begin;
  write_results(job, task, totals, [&](int64_t row, int64_t n, F32 total) JQ_INLINE_LAMBDA {
    if (!has_scales) return total;
    const IntegerInputs::Header& header = inputs.header(first_row + row);
    if (scales) total = to_float(I32(total)) * header.first_scale * load<F32>(scales + n);
    return total * header.factor;
  });
}

}  // namespace

extern const ProductKernels kIntegerProduct;
const ProductKernels kIntegerProduct = {schedule, prepare_integers, multiply};

}  // namespace jaxquant::JQ_BUILD
