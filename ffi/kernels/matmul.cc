#include "kernels/matmul.h"

#include "kernels/kernels.h"

namespace jaxquant::JQ_BUILD {

void matmul(const MatmulJob& job, const Panel& panel, float* scratch) {
  const int64_t rows = panel.rows.end - panel.rows.begin,
                outputs = panel.outputs.end - panel.outputs.begin;
  const Rows sums = {scratch, Task::sums_stride(outputs)};
  std::memset(sums.data, 0, rows * sums.stride * sizeof(float));
  const Task task = {job, panel, rows, outputs, sums, sums[rows]};
  if (!multiply_few_rows(task)) multiply_by_tiles(task);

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
