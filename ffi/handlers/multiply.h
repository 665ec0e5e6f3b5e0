// Cuts a product into tasks, and runs them.
#pragma once

#include "handlers/shapes.h"
#include "kernels/products/job.h"
#include "xla/ffi/api/ffi.h"

namespace jaxquant {

// `length` in equal parts of at most `most`, rounded up to `unit`. There are a multiple of `count`.
inline int64_t part_of(int64_t length, int64_t most, int64_t count, int64_t unit) {
  const int64_t parts = divide_up(divide_up(length, most), count) * count;
  return divide_up(divide_up(length, parts), unit) * unit;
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

// Without a `pool`, the calling thread does it all.
void multiply(xla::ffi::ThreadPool* pool, const ProductKernels& kernels, ProductJob& job);

// Which loop the latest product ran. Tests ask, since every loop gives the right result.
const char* latest_product_loop();

}  // namespace jaxquant
