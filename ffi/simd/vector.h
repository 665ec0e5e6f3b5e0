// The vector types. An instruction set's header defines kLanes and then includes this.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#define JQ_INLINE inline __attribute__((always_inline))
#define JQ_INLINE_LAMBDA __attribute__((always_inline))
#define JQ_NOINLINE __attribute__((noinline))
// Accumulators stay in registers only if the loops over them are gone.
#define JQ_UNROLL _Pragma("GCC unroll 16")

// Each build has a namespace of its own, so that the linker never indices a wide instruction for a
// processor that lacks it.
namespace jaxquant::JQ_BUILD {

typedef float F32 __attribute__((vector_size(4 * kLanes)));
typedef int32_t I32 __attribute__((vector_size(4 * kLanes)));  // Also a mask: -1 or 0 in each lane.
typedef uint32_t U32 __attribute__((vector_size(4 * kLanes)));
typedef int8_t I8 __attribute__((vector_size(4 * kLanes)));
typedef uint8_t U8 __attribute__((vector_size(4 * kLanes)));
typedef int16_t I16 __attribute__((vector_size(4 * kLanes)));
typedef uint16_t U16 __attribute__((vector_size(4 * kLanes)));
typedef int64_t I64 __attribute__((vector_size(4 * kLanes)));
typedef uint64_t U64 __attribute__((vector_size(4 * kLanes)));

// One byte for each lane, in the first kLanes of 16.
typedef uint8_t Bytes __attribute__((vector_size(16)));
typedef uint16_t BytePairs __attribute__((vector_size(16)));
typedef uint32_t ByteQuads __attribute__((vector_size(16)));
typedef uint64_t ByteOctets __attribute__((vector_size(16)));

template <class T>
JQ_INLINE T load(const void* source) {
  T value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

template <class T>
JQ_INLINE void store(void* target, T value) {
  std::memcpy(target, &value, sizeof value);
}

}  // namespace jaxquant::JQ_BUILD
