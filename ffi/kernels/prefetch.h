// Processors prefetch neither across pages nor along short strided runs, so the kernels do.
#pragma once

#include "simd/simd.h"

namespace jaxquant::JQ_BUILD {

// How far ahead a stream of weights must be fetched to hide the latency of main memory.
constexpr int64_t kStreamAhead = 2048;

// Into the second-level cache. The address may lie outside any buffer.
JQ_INLINE void prefetch(const void* base, int64_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(base) + offset), 0, 2);
}

}  // namespace jaxquant::JQ_BUILD
