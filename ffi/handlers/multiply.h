// Cuts a product into tasks, and runs them.
#pragma once

#include <functional>

#include "handlers/shapes.h"
#include "kernels/products/job.h"
#include "xla/ffi/api/ffi.h"

namespace jaxquant {

// `length` in equal parts of at most `most`, rounded up to `unit`. There are a multiple of `count`.
inline int64_t part_of(int64_t length, int64_t most, int64_t count, int64_t unit) {
  const int64_t parts = round_up(divide_up(length, most), count);
  return round_up(divide_up(length, parts), unit);
}

// Fetching and unpacking a weight costs about as much as using it for four rows.
inline int64_t cost_of(const ProductJob& job) {
  return job.output.size / job.m * (job.m + 3) * job.k;
}

// Makes `job` compute only these rows of its results, all by one matrix.
inline void narrow_results(ProductJob& job, Range rows, int64_t matrix) {
  job.first_matrix = matrix;
  job.m = length_of(rows);
  job.output.data = address_of(job.output, rows.begin * job.n);
  job.output.size = job.m * job.n;
}

// Is called once a task's results are written, on the thread whose cache holds them.
using AfterTask = std::function<void(const Task&)>;

// Runs `count` jobs that have the same inputs and the same format of weights. Without a `pool`, the
// calling thread does it all.
void multiply(xla::ffi::ThreadPool* pool, const ProductKernels& kernels, ProductJob* jobs,
              int count = 1, const AfterTask& after = nullptr);

// Which loop the latest product ran, and in how many tasks. Tests ask, since no result shows it.
const char* latest_product_loop();
int64_t latest_product_tasks();

}  // namespace jaxquant
