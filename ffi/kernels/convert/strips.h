// Strips of four vectors, for the loops that are short enough to run at the speed of memory.
//
// Such a loop switches on its options once a strip, so it needs no copy for each combination.
#pragma once

#include "kernels/formats/codec.h"

// Runs the next statement for each vector `v` of a strip.
#define JQ_EACH_VECTOR(v) JQ_UNROLL for (int v = 0; v < kStripVectors; ++v)

namespace jaxquant::JQ_BUILD {

constexpr int kStripVectors = 4, kStrip = kStripVectors * kLanes;

template <class Vector>
using Strip = Vector[kStripVectors];

// Calls `body` with float32, bfloat16 or float16 as a `Known`.
template <class Body>
JQ_INLINE void with_value_type(Type type, Body body) {
  if (__builtin_expect(type == kF32, true)) return body(Known<kF32>{});
  if (type == kBF16) return body(Known<kBF16>{});
  body(Known<kF16>{});
}

template <class Source>
JQ_INLINE void read_strip(const Coder& coder, Source source, Vectors run, int64_t i,
                          Strip<F32>& values) {
  const int bytes = kStrip * bits_of(source) / 8;
  const uint8_t* input = run.input + uint64_t(i) / kStrip * bytes;
  // One tile ahead, which is also where a fused calibration reads next.
  JQ_UNROLL for (int line = 0; line < bytes; line += 64) {
    prefetch(input, kTile / kStrip * bytes + line);
  }
  JQ_EACH_VECTOR(v) values[v] = coder.read(source, input, v * kLanes);
}

// Any NaN among the `values` must be the canonical one.
JQ_INLINE void write_strip(const Coder& coder, Type type, Vectors run, int64_t i,
                           const Strip<F32>& values) {
  with_value_type(type, [&](auto target) JQ_INLINE_LAMBDA {
    uint8_t* output = run.output + i * (bits_of(target) / 8);
    JQ_EACH_VECTOR(v) coder.write_canonical(target, output, v * kLanes, values[v]);
  });
}

}  // namespace jaxquant::JQ_BUILD
