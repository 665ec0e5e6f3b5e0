#include "handlers/multiply.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <new>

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

struct alignas(kMaxVectorBytes) Line {
  uint8_t bytes[kMaxVectorBytes];
};
struct PreparedInputs {
  Line lines[kPreparedBytes / sizeof(Line)];
};

int64_t task_width(const ProductJob& job, int64_t rows, int64_t workers) {
  // Long runs of each stored row stream best.
  if (job.weights.is_kn) {
    const int64_t widest = kMaxTaskResults / (rows <= kFewRows ? kFewRows : kMaxTaskRows);
    return part_of(job.n, widest, workers, 2 * kMicropanelWidth);
  }
  if (job.schedule.loop == Loop::kBinary) {
    const int64_t widest = std::clamp(8 * kStreamedWeights / job.k, kBinaryPanelWidth, kStaged);
    return part_of(job.n, widest, workers, kBinaryPanelWidth);
  }
  if (job.schedule.loop == Loop::kStreamRows) {
    const int64_t widest =
        std::clamp(kStreamedWeights / job.k, kMicropanelWidth, kMaxStreamedOutputs);
    return part_of(job.n, widest, workers, 16);
  }
  const int64_t micropanels = divide_up(kTaskWeights, kMicropanelWidth * job.k * rows);
  return std::min(micropanels, kMaxTaskResults / kMaxTaskRows / kMicropanelWidth) *
         kMicropanelWidth;
}

// Runs `body(task, part, scratch)` for each of `parts`, over the prepared rows. Those are whole
// matrices, or lie within one.
template <class Body>
void for_each_task(const ProductJob& job, int64_t parts, const Workers& workers, Body body) {
  const Range all = job.prepared_rows;
  const int64_t rows = std::min(job.m, length_of(all)), matrices = length_of(all) / rows;
  const int64_t height = part_of(rows, kMaxTaskRows, 1, 1), down = divide_up(rows, height);
  const int64_t sharers = matrices * down == 1 ? divide_up(workers.count(), parts) : 1;
  const int64_t width = task_width(job, height, sharers);
  const int64_t across = divide_up(job.n, width);
  const int64_t first_matrix = job.first_matrix + all.begin / job.m;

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

}  // namespace

void multiply(xla::ffi::ThreadPool* pool, const ProductKernels& kernels, ProductJob& job) {
  job.schedule = kernels.schedule(job);
  latest_loop.store(job.schedule.loop, std::memory_order_relaxed);
  const int64_t rows = job.output.size / job.n, parts = divide_up(job.k, job.schedule.part);
  const int64_t partial_bytes =
      parts == 1 ? 0
                 : parts * divide_up(job.n, kMicropanelWidth) * kMicropanelWidth * sizeof(float);
  const bool has_offsets = codec_of(job.weights.offset.format.type) != Codec::kAbsent;
  const int64_t sum_lines =
      has_offsets ? divide_up(divide_up(job.k, job.weights.k_block) * sizeof(float), sizeof(Line))
                  : 0;
  job.block_sums_stride = sum_lines * sizeof(Line) / sizeof(float);
  const int64_t row_bytes =
      job.schedule.prepared_row_bytes + sum_lines * sizeof(Line) + partial_bytes;
  int64_t at_once = std::max<int64_t>(kPreparedBytes / row_bytes - 1, 1);
  at_once = at_once >= job.m ? at_once / job.m * job.m : part_of(job.m, at_once, 1, 1);

  std::unique_ptr<Line[]> oversized;
  if (2 * row_bytes > kPreparedBytes) oversized.reset(new Line[2 * row_bytes / sizeof(Line) + 1]);
  job.prepared = oversized ? oversized[0].bytes
                           : reinterpret_cast<uint8_t*>(kept_by_this_thread<PreparedInputs>());
  if (!job.prepared) throw std::bad_alloc();

  const Workers workers(pool, cost_of(job));
  for (int64_t first = 0; first < rows; first = job.prepared_rows.end) {
    const int64_t limit = at_once < job.m ? (first / job.m + 1) * job.m : rows;
    job.prepared_rows = {first, std::min(first + at_once, limit)};
    const int64_t count = length_of(job.prepared_rows), piece = divide_up(kTaskWeights / 2, job.k);
    job.block_sums =
        reinterpret_cast<float*>(job.prepared + (count + 1) * job.schedule.prepared_row_bytes);
    workers.run(divide_up(count, piece), [&](int64_t index, int) {
      kernels.prepare(job, {index * piece, std::min((index + 1) * piece, count)});
    });
    if (parts > 1) {
      job.partial_totals = job.block_sums + count * job.block_sums_stride;
      for_each_task(job, parts, workers, [&](const Task& task, int64_t part, Scratch& scratch) {
        kernels.sum_part(job, task, part, scratch);
      });
    }
    const Workers finishers = parts > 1 ? Workers(pool, parts * count * job.n) : workers;
    for_each_task(job, 1, finishers, [&](const Task& task, int64_t, Scratch& scratch) {
      kernels.multiply(job, task, scratch);
    });
  }
}

const char* latest_product_loop() {
  constexpr const char* kNames[] = {"panels",    "stream_rows", "stream_columns",
                                    "depthwise", "squares",     "binary"};
  return kNames[int(latest_loop.load(std::memory_order_relaxed))];
}

}  // namespace jaxquant
