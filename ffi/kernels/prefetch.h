// Processors prefetch neither across pages nor along short strided runs, so the kernels do.
#pragma once

#include "simd/simd.h"

namespace jaxquant::JQ_BUILD {

constexpr int64_t kCacheLine = 64;
// How far ahead a stream of weights must be fetched to hide the latency of main memory.
constexpr int64_t kStreamAhead = 8192;

// Into the second-level cache. The address may lie outside any buffer.
JQ_INLINE void prefetch(const void* base, int64_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(base) + offset), 0, 2);
}

// Fetches `rows` runs of `width` bytes in `steps` equal parts, so that other work hides the wait.
class Prefetcher {
 public:
  Prefetcher(const void* base, int64_t first, int64_t stride, int64_t width, int64_t rows,
             int64_t steps)
      : base_(base),
        row_(first),
        end_(first + rows * stride),
        stride_(stride),
        width_(width),
        lines_in_step_(rows * (width / kCacheLine + 1) / steps + 1) {}

  JQ_INLINE void step() {
    for (int64_t i = 0; i < lines_in_step_ && row_ < end_; ++i) {
      prefetch(base_, row_ + column_);
      column_ += kCacheLine;
      if (column_ >= width_) column_ = 0, row_ += stride_;
    }
  }

 private:
  const void* base_;
  int64_t row_, column_ = 0, end_, stride_, width_, lines_in_step_;
};

}  // namespace jaxquant::JQ_BUILD
