// Runs tasks on the calling thread and XLA's pool.
#pragma once

#include <cstdint>
#include <functional>

#include "kernels/jobs.h"
#include "xla/ffi/api/ffi.h"

namespace jaxquant {

class Workers {
 public:
  // `cost` is the work in all, counted in elements of a simple conversion. Without a `pool`,
  // the calling thread is the only worker.
  Workers(xla::ffi::ThreadPool* pool, int64_t cost);

  int count() const { return count_; }

  // Calls `task(index, worker)` for every index, with IEEE arithmetic, and returns when all are
  // done. No two calls with the same `worker` run at once. A task must not throw.
  void run(int64_t tasks, const std::function<void(int64_t, int)>& task) const;

  // Calls `task` for pieces of a stream that begin on whole bytes.
  void run_over(const Stream& stream, const std::function<void(Range, int)>& task) const;

 private:
  xla::ffi::ThreadPool* pool_;
  int count_;
};

}  // namespace jaxquant
