// How the kernels loop: in tiles, over whole vectors, and with hot options known when compiled.
//
// Each loop is written once, and switches on its options in every iteration. Those branches are
// predicted, so any combination runs on vectors. Passing an option as `Known` removes its switch.
#pragma once

#include <type_traits>

#include "kernels/jobs.h"
#include "kernels/prefetch.h"
#include "simd/simd.h"

namespace jaxquant::JQ_BUILD {

template <auto kValue>
using Known = std::integral_constant<std::remove_const_t<decltype(kValue)>, kValue>;

// If `option` is one of kHot, returns what `body` returns for it as a `Known`. Otherwise false.
template <auto... kHot, class Option, class Body>
JQ_INLINE bool if_hot(Option option, Body body) {
  if constexpr (kIsVector) {
    return ((option == kHot && body(Known<kHot>{})) || ...);
  } else {
    return false;
  }
}

// Calls `body` with `count`, from 1 to kMax, as a `Known`.
template <int kMax, class Body>
JQ_INLINE void with_count(int64_t count, Body body) {
  if constexpr (kMax > 1) {
    if (count < kMax) return with_count<kMax - 1>(count, body);
  }
  body(Known<kMax>{});
}

// Calls `body` with `value`, which is one of kAll, as a `Known`.
template <int... kAll, class Body>
JQ_INLINE void with_one_of(int value, Body body) {
  ((value == kAll ? body(Known<kAll>{}) : void()), ...);
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t ceil_to(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// The most elements whose parameters and random bits are staged at once.
constexpr int64_t kTile = 4096;

// Calls `body(start, count)` for pieces that end at multiples of `tile` and at padded rows' ends.
template <class Body>
JQ_INLINE void for_each_tile(Range range, int64_t tile, int64_t ragged_row, Body body) {
  for (int64_t start = range.begin, count; start < range.end; start += count) {
    const int64_t column = ragged_row ? start % ragged_row : start;
    count = min(tile - column % tile, range.end - start);
    if (ragged_row) count = min(count, ragged_row - column);
    body(start, count);
  }
}

// Whole vectors of elements. Their parameters are those from `first` on in the current tile.
struct Vectors {
  const uint8_t* input;
  uint8_t* output;
  int64_t first, count;

  // One tile ahead, which is also where a fused calibration reads next.
  JQ_INLINE void prefetch_input(Type source, int64_t i) const {
    const int bits = bits_of(source);
    prefetch(input, kTile * bits / 8 + (bits % 8 ? i * bits >> 3 : i * (bits / 8)));
  }
};

// Whole vectors, in which codes of any width fill whole bytes.
constexpr int kWholeBytes = kLanes < 8 ? 8 : kLanes;

// Runs `loop` over `count` elements, in multiples of kWidth. The remainder goes through the same
// loop as a padded copy, so it gets the same results and never touches a byte beyond the buffers.
template <int kWidth = kWholeBytes, class Loop>
JQ_INLINE void in_whole_vectors(const uint8_t* input, Type source, uint8_t* output, Type target,
                                int64_t count, Loop loop) {
  const int64_t rest = count % kWidth, whole = count - rest;
  if (whole) loop(Vectors{input, output, 0, whole});
  if (rest == 0) return;

  uint8_t padded_input[4 * kWidth] = {}, padded_output[4 * kWidth];
  std::memcpy(padded_input, input + whole * bits_of(source) / 8,
              ceil_div(rest * bits_of(source), 8));
  loop(Vectors{padded_input, padded_output, whole, kWidth});
  const int64_t bits = rest * bits_of(target);
  if (bits % 8) padded_output[bits / 8] &= (1 << bits % 8) - 1;
  std::memcpy(output + whole * bits_of(target) / 8, padded_output, ceil_div(bits, 8));
}

}  // namespace jaxquant::JQ_BUILD
