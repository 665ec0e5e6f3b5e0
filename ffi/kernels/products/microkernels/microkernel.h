// The integer microkernel: the only part of a product that is written for one instruction set.
//
// It multiplies *quads*: four bytes of weights in each lane, by four signed bytes of inputs. Each
// set has five kinds, which may be the same: `NarrowDot` for levels from -15 to 15, `MiddleDot` for
// codes of 5 or 6 bits, `RectifiedDot` for inputs that are not negative, `SymmetricDot` for
// levels from -127 to 127, and `WideDot`.
//
//   kMR, kNRVectors           the register tile: MR rows by NR outputs, in so many vectors
//   kTakesUnsigned            whether the weights' bytes are unsigned
//   kParts                    how many words a quad becomes
//   kMaxSegment           how much of K a sum can take before `widened`
//   kIsCentred                whether a sum fits only if it starts from the middle of its range.
//                             With 6-bit codes, a segment is then half as long.
//   weights(q, i), inputs(q, i)   word i of a quad
//   start(low, high)          a sum that counts as low + high. `low` offsets the products of the
//                             first two bytes of each quad, and `high` those of the last two.
//   add(sum, w, x)            adds the products of two words
//   times(sum, factor)        a sum that counts as `factor` times as much
//   widened(sum)              as int32, modulo 2^32
//   add_quads(w, x, n, sums)  `add`, for a tile and n quads. `n` is even.
#pragma once

#include "kernels/products/driver.h"

namespace jaxquant::JQ_BUILD {

// The words of a vector of inputs, quad after quad.
template <class Dot>
JQ_INLINE void as_words(U32 quads, U32 (&words)[Dot::kParts]) {
  JQ_UNROLL for (int part = 0; part < Dot::kParts; ++part) words[part] = Dot::inputs(quads, part);
  interleave(words);
}

// The weights have a line of `line` words for each of the inputs' words.
template <class Dot, int kRows, int kVectors>
JQ_INLINE void add_by_broadcast(const uint32_t* weights, int64_t line, const uint32_t* inputs,
                                int64_t row, int64_t quads, U32 (&sums)[kRows][kVectors]) {
  const uint32_t* end = inputs + quads * Dot::kParts;
  // Unrolled, the compiler would regroup these sums, and run out of registers.
  _Pragma("GCC unroll 1") for (; inputs < end; ++inputs, weights += line) {
    U32 w[kVectors];
    JQ_UNROLL for (int v = 0; v < kVectors; ++v) w[v] = load<U32>(weights + v * kLanes);
    JQ_UNROLL for (int m = 0; m < kRows; ++m) {
      const U32 x = splat(inputs[m * row]);
      JQ_UNROLL for (int v = 0; v < kVectors; ++v) sums[m][v] = Dot::add(sums[m][v], w[v], x);
    }
  }
}

// What holds unless a `Dot` says otherwise: a quad is one word, and sums are int32.
template <class Dot>
struct QuadDot {
  static constexpr int kParts = 1;
  static constexpr bool kIsCentred = false;
  static constexpr int64_t kMaxSegment = 4 * kKCWords;

  static JQ_INLINE U32 weights(U32 quad, int) { return quad; }
  static JQ_INLINE U32 inputs(U32 quad, int) { return quad; }
  static JQ_INLINE uint32_t start(uint32_t low, uint32_t high) { return low + high; }
  static JQ_INLINE U32 times(U32 sum, uint32_t factor) { return sum * factor; }
  static JQ_INLINE U32 widened(U32 sum) { return sum; }

  template <int kRows, int kVectors>
  static JQ_INLINE void add_quads(const uint32_t* weights, const uint32_t* inputs, int64_t quads,
                                  U32 (&sums)[kRows][kVectors]) {
    add_by_broadcast<Dot>(weights, kMicropanelWidth, inputs, kKCWords, quads, sums);
  }
};

}  // namespace jaxquant::JQ_BUILD

#if defined(JQ_SIMD_IS_X86)
#include "kernels/products/microkernels/x86.h"
#elif defined(JQ_SIMD_IS_NEON)
#include "kernels/products/microkernels/neon.h"
#else
#include "kernels/products/microkernels/scalar.h"
#endif
