// The handlers that multiply by quantized weights, and how they cut the work into tasks.

#include <algorithm>
#include <atomic>
#include <memory>
#include <new>

#include "handlers/handlers.h"
#include "handlers/weights.h"
#include "handlers/workers.h"

namespace jaxquant {
namespace {

// Inputs are prepared this much at a time, or a row if that is more.
constexpr int64_t kPreparedBytes = 1 << 23;
// Smaller tasks would be mostly set-up.
constexpr int64_t kTaskWeights = 1 << 15;
// And streams take a while to get up to speed.
constexpr int64_t kStreamedWeights = 1 << 19;

std::atomic<Loop> latest_loop;

// Each thread keeps its own, since faulting memory in again would cost more than a small product.
template <class T>
T* kept_by_this_thread() {
  thread_local std::unique_ptr<T> memory;
  if (!memory) memory.reset(new (std::nothrow) T);
  return memory.get();
}

struct alignas(kWidestVector) Line {
  uint8_t bytes[kWidestVector];
};
struct PreparedInputs {
  Line lines[kPreparedBytes / sizeof(Line)];
};

// `length` in equal parts of at most `most`, rounded up to `unit`. There are a multiple of `count`.
int64_t part_of(int64_t length, int64_t most, int64_t count, int64_t unit) {
  const int64_t parts = divide_up(divide_up(length, most), count) * count;
  return divide_up(divide_up(length, parts), unit) * unit;
}

int64_t task_width(const ProductJob& job, int64_t rows, int64_t workers) {
  // Long runs of each stored row stream best.
  if (job.weights.sums_rows) {
    const int64_t widest = kMostTaskResults / (rows <= kFewRows ? kFewRows : kMostTaskRows);
    return part_of(job.n, widest, workers, 2 * kSheetWidth);
  }
  if (job.schedule.loop == Loop::kStreamRows) {
    const int64_t widest = std::clamp(kStreamedWeights / job.k, kSheetWidth, kMostStreamedOutputs);
    return part_of(job.n, widest, workers, 16);
  }
  const int64_t sheets = divide_up(kTaskWeights, kSheetWidth * job.k * rows);
  return std::min(sheets, kMostTaskResults / kMostTaskRows / kSheetWidth) * kSheetWidth;
}

// Runs `body(task, part, scratch)` for each of `parts`, over the prepared rows. Those are whole
// matrices, or lie within one.
template <class Body>
void for_each_task(const ProductJob& job, int64_t parts, const Workers& workers, Body body) {
  const Range all = job.prepared_rows;
  const int64_t rows = std::min(job.m, length_of(all)), matrices = length_of(all) / rows;
  const int64_t height = part_of(rows, kMostTaskRows, 1, 1), down = divide_up(rows, height);
  const int64_t sharers = matrices * down == 1 ? divide_up(workers.count(), parts) : 1;
  const int64_t width = task_width(job, height, sharers);
  const int64_t across = divide_up(job.n, width), first_matrix = all.begin / job.m;

  std::atomic<bool> out_of_memory = false;
  workers.run(parts * matrices * down * across, [&](int64_t index, int) {
    const int64_t band = quotient(index, across), matrix = quotient(band, down);
    const int64_t part = quotient(matrix, matrices), in_part = matrix - part * matrices;
    const int64_t first = all.begin + in_part * rows, row = (band - matrix * down) * height;
    const int64_t output = (index - band * across) * width;
    const Task task = {first_matrix + in_part,
                       {first + row, first + std::min(row + height, rows)},
                       {output, std::min(output + width, job.n)}};
    if (Scratch* scratch = kept_by_this_thread<Scratch>()) {
      body(task, part, *scratch);
    } else {
      out_of_memory = true;
    }
  });
  if (out_of_memory) throw std::bad_alloc();
}

void multiply(Call& call, const ProductKernels& kernels, ProductJob& job) {
  job.schedule = kernels.schedule(job);
  latest_loop.store(job.schedule.loop, std::memory_order_relaxed);
  const int64_t rows = job.output.size / job.n, parts = divide_up(job.k, job.schedule.part);
  const int64_t partial_bytes =
      parts == 1 ? 0 : parts * divide_up(job.n, kSheetWidth) * kSheetWidth * sizeof(float);
  const int64_t row_bytes = job.schedule.prepared_row_bytes + partial_bytes;
  int64_t at_once = std::max<int64_t>(kPreparedBytes / row_bytes - 1, 1);
  at_once = at_once >= job.m ? at_once / job.m * job.m : part_of(job.m, at_once, 1, 1);

  std::unique_ptr<Line[]> oversized;
  if (2 * row_bytes > kPreparedBytes) oversized.reset(new Line[2 * row_bytes / sizeof(Line) + 1]);
  job.prepared = oversized ? oversized[0].bytes
                           : reinterpret_cast<uint8_t*>(kept_by_this_thread<PreparedInputs>());
  if (!job.prepared) throw std::bad_alloc();

  // Fetching and unpacking a weight costs about as much as using it for four rows.
  const Workers workers(call.pool(), rows / job.m * (job.m + 3) * job.k * job.n);
  for (int64_t first = 0; first < rows; first = job.prepared_rows.end) {
    const int64_t limit = at_once < job.m ? (first / job.m + 1) * job.m : rows;
    job.prepared_rows = {first, std::min(first + at_once, limit)};
    const int64_t count = length_of(job.prepared_rows), piece = divide_up(kTaskWeights / 2, job.k);
    workers.run(divide_up(count, piece), [&](int64_t index, int) {
      kernels.prepare(job, {index * piece, std::min((index + 1) * piece, count)});
    });
    if (parts > 1) {
      job.partial_totals =
          reinterpret_cast<float*>(job.prepared + (count + 1) * job.schedule.prepared_row_bytes);
      for_each_task(job, parts, workers, [&](const Task& task, int64_t part, Scratch& scratch) {
        kernels.sum_part(job, task, part, scratch);
      });
    }
    const Workers finishers = parts > 1 ? Workers(call.pool(), parts * count * job.n) : workers;
    for_each_task(job, 1, finishers, [&](const Task& task, int64_t, Scratch& scratch) {
      kernels.multiply(job, task, scratch);
    });
  }
}

// Reads what both products have in common. `block` is that of the inputs, or longer than K.
void describe(Call& call, int64_t block, ProductJob& job) {
  const Array input = call.operand(), scale = call.operand(), zero_point = call.operand();
  require(!call.operand(), "the inputs' scales must have one level");
  const WeightArrays weights = {call.operand(), call.operand(), call.operand(), call.operand()};
  const Array output = call.result();
  const int64_t matrices = describe_weights(call, weights, input.shape, job.weights);
  job.k = job.weights.sums_rows ? job.weights.rows : job.weights.columns;
  job.n = job.weights.sums_rows ? job.weights.columns : job.weights.rows;
  require(input.shape.back() == job.k && block > 0, "the input must match the weights");
  job.m = input.stream.size / job.k / matrices;

  Shape shape = input.shape;
  shape.back() = job.n;
  job.output = (weights.scale ? output.of_values() : output.of_type({kS32})).of_shape(shape).stream;

  Inputs& inputs = job.inputs;
  inputs.format = input.of_type({kF32, kF16, kBF16, kF8, kS8, kU8}).stream.format;
  pad(input, inputs.values);
  inputs.block = std::min(block, job.k);
  shape.back() = divide_up(job.k, inputs.block);
  const auto data_of = [&](const Array& array, Type type) -> const void* {
    return array ? array.of_type({type}).of_shape(shape).stream.data : nullptr;
  };
  inputs.scales = static_cast<const float*>(data_of(scale, kF32));
  inputs.zero_points = static_cast<const int32_t*>(data_of(zero_point, kS32));
}

void describe_levels(Call& call, Weights& weights) {
  if (is_integer(weights.format.type)) {
    return require(bits_of(weights.format.type) <= 8, "integer codes must have up to 8 bits");
  }
  const auto levels = call.attribute<xla::ffi::Span<const int8_t>>("levels");
  const auto unit = call.attribute<xla::ffi::Span<const float>>("unit");
  require(bits_of(weights.format.type) <= 4 && levels.size() == 16 && unit.size() == 1,
          "other codes must have up to 4 bits, 16 levels and a unit");
  std::copy(levels.begin(), levels.end(), weights.levels);
  weights.unit = unit[0];
}

}  // namespace

void handle_matmul(Call& call) {
  ProductJob job;
  describe(call, INT64_MAX, job);
  require(job.output.format.type != kS32 && !job.inputs.zero_points,
          "the weights must have a scale, and the inputs no zero point");
  multiply(call, call.build().float_product, job);
}

void handle_integer_matmul(Call& call) {
  ProductJob job;
  describe(call, call.attribute<int64_t>("block"), job);
  describe_levels(call, job.weights);
  job.inputs.formula = call.option<Formula>("formula", {"divide", "reciprocal"});

  const Inputs& inputs = job.inputs;
  const bool is_scaled = job.output.format.type != kS32,
             holds_codes = is_integer(inputs.format.type);
  require(holds_codes ? bool(inputs.scales) == is_scaled
                      : is_scaled && !inputs.scales && !inputs.zero_points,
          "codes must have scales if the weights do, and floats no parameters");
  const auto fits = [&](int64_t block, int64_t multiple) {
    return block == job.k || (is_scaled && block % multiple == 0);
  };
  const int64_t run = bits_of(job.weights.format.type) == 2 ? 16 : 8;
  require(fits(inputs.block, holds_codes ? run : 16) && fits(job.weights.k_block, run),
          "blocks must have scales, and hold whole runs of codes");
  multiply(call, call.build().integer_product, job);
}

const char* latest_product_loop() {
  constexpr const char* kNames[] = {"panels", "stream_rows", "stream_columns"};
  return kNames[int(latest_loop.load(std::memory_order_relaxed))];
}

}  // namespace jaxquant
