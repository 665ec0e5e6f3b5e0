#include "kernels/products/matmul.h"

#include "kernels/kernels.h"

namespace jaxquant::JQ_BUILD {

namespace {

bool are_finite(const Task& task) {
  I32 largest = {};
  for (int64_t row = 0; row < task.rows; ++row) {
    for (int64_t n = 0; n < task.outputs; n += kLanes) {
      largest = max(largest, magnitude_bits(load<F32>(task.sums[row] + n)));
    }
  }
  return reduce_max(largest) < kInfinityBits;
}

// A sum that is scaled afterwards can overflow where the true one does not. Finite sums stay as
// they are, or they would depend on which others share their panel.
void mend_overflows(const Task& task) {
  const Rows again = task.sums.from(task.rows, 0);
  std::memset(again.data, 0, task.rows * again.stride * sizeof(float));
  multiply_by_tiles({task.job, task.panel, task.rows, task.outputs, again, again[task.rows]});
  for (int64_t row = 0; row < task.rows; ++row) {
    for (int64_t n = 0; n < task.outputs; ++n) {
      if (!__builtin_isfinite(task.sums[row][n])) task.sums[row][n] = again[row][n];
    }
  }
}

}  // namespace

void matmul(const MatmulJob& job, const Panel& panel, float* scratch) {
  const int64_t rows = panel.rows.end - panel.rows.begin,
                outputs = panel.outputs.end - panel.outputs.begin;
  const Rows sums = {scratch, Task::sums_stride(outputs)};
  std::memset(sums.data, 0, rows * sums.stride * sizeof(float));
  const Task task = {job, panel, rows, outputs, sums, sums[rows]};
  if (!multiply_few_rows(task)) {
    multiply_by_tiles(task);
  } else if (!are_finite(task)) {
    mend_overflows(task);
  }

  const Type type = job.output.format.type;
  const Coder writer(job.output.format);
  for (int64_t row = 0; row < rows; ++row) {
    uint8_t* output =
        address_of(job.output, (panel.rows.begin + row) * job.shape.outputs + panel.outputs.begin);
    in_whole_vectors(reinterpret_cast<uint8_t*>(sums[row]), kF32, output, type, outputs,
                     [&](Vectors run) {
                       for (int64_t i = 0; i < run.count; i += kLanes)
                         writer.write(type, run.output, i, load<F32>(run.input + 4 * i));
                     });
  }
}

}  // namespace jaxquant::JQ_BUILD
