#include "kernels/products/integers.h"

namespace jaxquant::JQ_BUILD {

namespace {

constexpr int64_t kMaxStreamedInputs = 4;  // With more rows, panels pay.

Loop loop_for(const ProductJob& job) {
  // A stream decodes the weights again for each row, which costs a trellis more.
  const int64_t most = kMaxStreamedInputs - is_trellis(job.weights.format.type);
  if (job.m > most || inputs_have_zero_points(job)) return Loop::kPanels;
  if (job.weights.is_kn) return Loop::kStreamColumns;
  const int run = run_of(bits_of(job.weights.format.type));
  return can_stream_rows(job.weights, run) ? Loop::kStreamRows : Loop::kPanels;
}

}  // namespace

ByteDecoder::ByteDecoder(const ProductJob& job)
    : mapping{},
      bits(bits_of(job.weights.format.type)),
      by_trellis(is_trellis(job.weights.format.type)),
      by_table(bits < 4 || !is_integer(job.weights.format.type)),
      is_rectified(job.inputs.are_rectified && bits == 8 && loop_for(job) == Loop::kPanels) {
  const Weights& weights = job.weights;
  const Type type = weights.format.type;
  if (by_trellis) {
    const bool streams_rows = loop_for(job) == Loop::kStreamRows;
    mapping = trellis_mapping(
        weights.format, streams_rows ? SymmetricDot::kTakesUnsigned : WideDot::kTakesUnsigned);
    is_narrow = false;
    return;
  }
  if (is_integer(type)) {
    is_narrow = bits <= 4;
    mapping.bias = sign_bits(type) & ((1 << bits) - 1);
    mapping.flip = bits == 4 ? sign_bits(type) : uint32_t(mapping.bias) * 0x01010101;
    for (int code = 0; code < 8; ++code) mapping.table[code] = uint8_t(code ^ mapping.bias);
    const bool takes_unsigned =
        is_rectified ? RectifiedDot::kTakesUnsigned : WideDot::kTakesUnsigned;
    if (bits == 8 && !takes_unsigned) mapping.flip ^= 0x80808080, mapping.bias -= 128;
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

// The longest that lies within one block of each operand, in whole runs of codes. A KC is as many
// as fit its `room`, and must not end within a word of trellis codes.
int64_t segment_for(const ProductJob& job, int64_t unit, int64_t longest, int64_t room) {
  const auto cuts_word = [&](int64_t segment) {
    return is_trellis(job.weights.format.type) && (room - room % segment) % kTrellisWord;
  };
  const auto divides = [&](int64_t segment, int64_t block) {
    return block == job.k || quotient(block, segment) * segment == block;
  };
  int64_t segment = min(longest, min(job.inputs.block, job.weights.k_block) + unit - 1) & -unit;
  while (!divides(segment, job.inputs.block) || !divides(segment, job.weights.k_block) ||
         cuts_word(segment))
    segment -= unit;
  return segment;
}

Schedule schedule(const ProductJob& job) {
  if (job.result_pixels) return schedule_winograd(job);
  Schedule chosen;
  chosen.loop = loop_for(job);
  // For few rows, a panel of (K, N) weights is one segment deep.
  const bool is_shallow = job.weights.is_kn && job.m <= kFewRows;
  if (job.inputs.pixels || (chosen.loop == Loop::kPanels && !is_shallow && supports_direct(job)))
    return schedule_direct(job);
  const auto choose = [&](auto levels, auto dot) {
    using Levels = decltype(levels);
    using Dot = decltype(dot);
    const int64_t longest = Dot::kMaxSegment / (Dot::kIsCentred && Levels::kBits == 6 ? 2 : 1);
    const int64_t room = 4 * kKCWords / Dot::kParts;
    chosen.segment = segment_for(job, max(8, Levels::kRun),
                                 is_shallow ? min(kStreamedRows, longest) : longest, room);
    const int64_t segments = quotient(room, chosen.segment);
    chosen.kc = segments * chosen.segment;
    int64_t bytes;
    if (chosen.loop == Loop::kStreamRows) {
      bytes = ceil_div(job.k, Levels::kCodes) * sizeof(IntegerStep<Levels::kQuads * Dot::kParts>);
    } else {
      bytes =
          ceil_div(job.k, chosen.kc) * (kKCWords * sizeof(uint32_t) + segments * sizeof(Segment));
    }
    chosen.part = chosen.loop == Loop::kStreamColumns ? part_for(job, chosen.segment) : job.k;
    chosen.prepared_row_bytes = IntegerInputs::header_bytes(job) + bytes;
  };
  const ByteDecoder decoder(job);
  chosen.loop == Loop::kStreamRows ? decoder.dispatch<true>(choose) : decoder.dispatch_any(choose);
  return chosen;
}

void prepare(const ProductJob& job, Range rows) {
  (job.schedule.loop == Loop::kWinograd ? prepare_winograd : prepare_integers)(job, rows);
}

void sum_part(const ProductJob& job, const Task& task, int64_t part, Scratch& scratch) {
  stream_integer_columns(job, task, range_of_part(job, part), scratch,
                         Totals::cleared(totals_of_part(job, task, part), task));
}

void multiply(const ProductJob& job, const Task& task, Scratch& scratch) {
  const Loop loop = job.schedule.loop;
  if (loop == Loop::kWinograd) return multiply_winograd(job, task, scratch);
  if (loop == Loop::kDirect) return multiply_direct(job, task, scratch);
  const Totals totals = Totals::cleared(scratch.totals[0], task);
  if (job.schedule.part < job.k) {
    (is_one_block(job) ? add_parts<U32> : add_parts<F32>)(job, task, totals);
  } else if (loop == Loop::kStreamColumns) {
    stream_integer_columns(job, task, {0, job.k}, scratch, totals);
  } else {
    (loop == Loop::kPanels ? multiply_integer_panels : stream_integer_rows)(job, task, scratch,
                                                                            totals);
  }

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
const ProductKernels kIntegerProduct = {schedule, prepare,           sum_part,
                                        multiply, supports_winograd, supports_pixels};

}  // namespace jaxquant::JQ_BUILD
