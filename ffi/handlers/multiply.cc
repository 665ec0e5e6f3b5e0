#include "handlers/multiply.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <new>
#include <tuple>
#include <utility>

#include "handlers/workers.h"

namespace jaxquant {
namespace {

// Inputs are prepared this much at a time, or a row if that is more.
constexpr int64_t kPreparedBytes = 1 << 23;
// Smaller tasks would be mostly set-up.
constexpr int64_t kTaskWeights = 1 << 15;
// And streams take a while to get up to speed.
constexpr int64_t kStreamedWeights = 1 << 19;

// Rows are cut for more tasks down to about this many, in multiples of the usual values of MR.
constexpr int64_t kMinTaskRows = 16, kRowsUnit = 12;
constexpr int64_t kLineFloats = kMaxVectorBytes / sizeof(float);

std::atomic<Loop> latest_loop;
std::atomic<int64_t> latest_tasks;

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

// Products that read the same prepared inputs. Their outputs are cut into tasks as if they lay side
// by side in one result.
struct Group {
  ProductJob *first, *last;

  ProductJob* begin() const { return first; }
  ProductJob* end() const { return last; }

  template <class Term>
  int64_t sum(Term term) const {
    int64_t total = 0;
    for (const ProductJob& job : *this) total += term(job);
    return total;
  }
};

bool has_offsets(const ProductJob& job) { return is_present(job.weights.offset); }

// For jobs with the same inputs and the same format of weights.
bool are_prepared_alike(const ProductJob& a, const ProductJob& b) {
  const auto layout = [](const ProductJob& job) {
    return std::tuple(job.m, job.schedule.loop, job.weights.k_block, has_offsets(job),
                      is_present(job.weights.zero_point));
  };
  return layout(a) == layout(b);
}

int64_t parts_of(const ProductJob& job) { return divide_up(job.k, job.schedule.part); }

// For each row.
int64_t partial_totals_of(const ProductJob& job) {
  return parts_of(job) == 1 ? 0 : parts_of(job) * round_up(job.n, kMicropanelWidth);
}

// Tasks begin at multiples of this many outputs.
int64_t task_unit(const ProductJob& job) {
  if (job.weights.is_kn) return 2 * kMicropanelWidth;
  if (job.schedule.loop == Loop::kBinary) return kBinaryPanelWidth;
  return job.schedule.loop == Loop::kStreamRows ? 16 : kMicropanelWidth;
}

int64_t task_width(const ProductJob& job, int64_t outputs, int64_t rows, int64_t workers) {
  int64_t widest;
  if (job.weights.is_kn) {
    // Long runs of each stored row stream best.
    widest = kMaxTaskResults / (rows <= kFewRows ? kFewRows : kMaxTaskRows);
  } else if (job.schedule.loop == Loop::kBinary) {
    widest = std::clamp(8 * kStreamedWeights / job.k, kBinaryPanelWidth, kStaged);
  } else if (job.schedule.loop == Loop::kStreamRows) {
    widest = std::clamp(kStreamedWeights / job.k, kMicropanelWidth, kMaxStreamedOutputs);
  } else {
    const int64_t micropanels = divide_up(kTaskWeights, kMicropanelWidth * job.k * rows);
    return std::min(micropanels * kMicropanelWidth, kMaxTaskResults / kMaxTaskRows);
  }
  return part_of(outputs, widest, workers, task_unit(job));
}

// How `count` results of one shape are cut into tasks.
struct Grid {
  int64_t height, width, down, across;

  Grid(const ProductJob& job, int64_t count, int64_t rows, int64_t outputs, int64_t workers) {
    // Each task packs its weights anew, so rows are only cut further to keep the workers busy.
    for (height = part_of(rows, kMaxTaskRows, 1, 1);; height = round_up(height / 2, kRowsUnit)) {
      down = divide_up(rows, height);
      width = task_width(job, outputs, height, divide_up(workers, count * down));
      across = divide_up(outputs, width);
      const int64_t tasks = count * down * across;
      if (height < 2 * kMinTaskRows || 16 * tasks >= 15 * round_up(tasks, workers)) break;
    }
  }
};

// Runs `body(job, task, part, scratch)` for each of `parts`, over the prepared rows. Those are
// whole matrices, or lie within one. Returns the number of tasks.
template <class Body>
int64_t for_each_task(Group group, int64_t parts, const Workers& workers, Body body) {
  const ProductJob& lead = *group.first;
  const Range all = lead.prepared_rows;
  const int64_t rows = std::min(lead.m, length_of(all)), matrices = length_of(all) / rows;
  const int64_t first_matrix = lead.first_matrix + all.begin / lead.m, unit = task_unit(lead);
  const int64_t outputs = group.sum([&](const ProductJob& job) { return round_up(job.n, unit); });
  const Grid grid(lead, parts * matrices, rows, outputs, workers.count());
  const int64_t tasks = parts * matrices * grid.down * grid.across;

  std::atomic<bool> out_of_memory = false;
  workers.run(tasks, [&](int64_t index, int) {
    Scratch* scratch = kept_by_this_thread<Scratch>();
    if (!scratch) return void(out_of_memory = true);
    const int64_t band = quotient(index, grid.across), matrix = quotient(band, grid.down);
    const int64_t part = quotient(matrix, matrices), in_part = matrix - part * matrices;
    const int64_t first = all.begin + in_part * rows;
    const int64_t row = (band - matrix * grid.down) * grid.height;
    Task task = {
        first_matrix + in_part, {first + row, first + std::min(row + grid.height, rows)}, {}};
    int64_t output = (index - band * grid.across) * grid.width;
    for (const ProductJob& job : group) {
      task.outputs = {std::max<int64_t>(output, 0), std::min(output + grid.width, job.n)};
      if (length_of(task.outputs) > 0) body(job, task, part, *scratch);
      output -= round_up(job.n, unit);
    }
  });
  if (out_of_memory) throw std::bad_alloc();
  return tasks;
}

void multiply_group(xla::ffi::ThreadPool* pool, const ProductKernels& kernels, Group group,
                    const AfterTask& after) {
  const ProductJob& lead = *group.first;
  const int64_t rows = lead.output.size / lead.n, input_bytes = lead.schedule.prepared_row_bytes;
  const int64_t block_sums =
      has_offsets(lead) ? round_up(divide_up(lead.k, lead.weights.k_block), kLineFloats) : 0;
  const int64_t partial_totals = group.sum(partial_totals_of);
  const int64_t row_bytes = input_bytes + (block_sums + partial_totals) * sizeof(float);
  int64_t at_once = std::max<int64_t>(kPreparedBytes / row_bytes - 1, 1);
  at_once = at_once >= lead.m ? at_once / lead.m * lead.m : part_of(lead.m, at_once, 1, 1);
  int64_t parts = 1;
  for (const ProductJob& job : group) parts = std::max(parts, parts_of(job));

  std::unique_ptr<Line[]> oversized;
  if (2 * row_bytes > kPreparedBytes) oversized.reset(new Line[2 * row_bytes / sizeof(Line) + 1]);
  uint8_t* prepared = oversized ? oversized[0].bytes
                                : reinterpret_cast<uint8_t*>(kept_by_this_thread<PreparedInputs>());
  if (!prepared) throw std::bad_alloc();

  const Workers workers(pool, group.sum(cost_of));
  for (int64_t first = 0; first < rows; first = lead.prepared_rows.end) {
    const int64_t limit = at_once < lead.m ? (first / lead.m + 1) * lead.m : rows;
    const int64_t count = std::min(at_once, limit - first);
    auto* sums = reinterpret_cast<float*>(prepared + (count + 1) * input_bytes);
    float* totals = sums + count * block_sums;
    for (ProductJob& job : group) {
      job.prepared_rows = {first, first + count}, job.prepared = prepared;
      job.block_sums = sums, job.block_sums_stride = block_sums;
      job.partial_totals = std::exchange(totals, totals + count * partial_totals_of(job));
    }
    const int64_t piece = divide_up(kTaskWeights / 2, lead.k);
    workers.run(divide_up(count, piece), [&](int64_t index, int) {
      kernels.prepare(lead, {index * piece, std::min((index + 1) * piece, count)});
    });

    const auto sum_part = [&](const ProductJob& job, const Task& task, int64_t part,
                              Scratch& scratch) {
      if (parts_of(job) > 1 && part < parts_of(job)) kernels.sum_part(job, task, part, scratch);
    };
    const auto finish = [&](const ProductJob& job, const Task& task, int64_t, Scratch& scratch) {
      kernels.multiply(job, task, scratch);
      if (after) after(task);
    };
    latest_tasks.store(parts > 1 ? for_each_task(group, parts, workers, sum_part)
                                 : for_each_task(group, 1, workers, finish),
                       std::memory_order_relaxed);
    if (parts > 1) for_each_task(group, 1, Workers(pool, count * partial_totals), finish);
  }
}

}  // namespace

void multiply(xla::ffi::ThreadPool* pool, const ProductKernels& kernels, ProductJob* jobs,
              int count, const AfterTask& after) {
  for (ProductJob& job : Group{jobs, jobs + count}) job.schedule = kernels.schedule(job);
  latest_loop.store(jobs->schedule.loop, std::memory_order_relaxed);
  for (Group group = {jobs, jobs}; group.last < jobs + count; group.first = group.last) {
    while (group.last < jobs + count && are_prepared_alike(*group.first, *group.last)) ++group.last;
    multiply_group(pool, kernels, group, after);
  }
}

int64_t latest_product_tasks() { return latest_tasks.load(std::memory_order_relaxed); }

const char* latest_product_loop() {
  constexpr const char* kNames[] = {"panels",   "stream_rows", "stream_columns", "depthwise",
                                    "winograd", "binary",      "direct"};
  return kNames[int(latest_loop.load(std::memory_order_relaxed))];
}

}  // namespace jaxquant
