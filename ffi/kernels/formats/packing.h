// How the products turn stored codes into lanes. One load gives each lane a *run* of consecutive
// codes. They are then taken out all lanes at a time, so that no code has to change lanes:
//
//   4-bit codes   | lane 0            | lane 1                  |
//   words         | 0 1 2 3 4 5 6 7   | 8 9 10 11 12 13 14 15   |
//   level(w, 0)   | 0                 | 8                       |  as a float
//   quad(b, 0)    | 0 2 4 6           | 8 10 12 14              |  as four bytes
//   quad(b, 1)    | 1 3 5 7           | 9 11 13 15              |
//
// It is the inputs that are put in this order, once, and not the weights.
#pragma once

#include "kernels/formats/codec.h"

namespace jaxquant::JQ_BUILD {

constexpr int run_of(int bits) {
  return bits <= 2 ? 16 : bits <= 4 ? 8 : bits <= 8 ? 4 : 32 / bits;
}

template <int kWidth>
struct Packing {
  static constexpr int kBits = kWidth, kRun = run_of(kBits);
  static constexpr int kCodes = kRun * kLanes, kBytes = kCodes * kBits / 8;  // In a load.
  static constexpr uint32_t kMask = ~0u >> (32 - kBits);

  static Range bytes_of(Range codes) {
    return {codes.begin * kBits / 8, ceil_div(codes.end * kBits, 8)};
  }

  // It reads up to a whole vector, even where that is more than kBytes.
  static JQ_INLINE U32 words(const uint8_t* source) {
    constexpr int kRunBits = kRun * kBits;
    if constexpr (kRunBits == 32) return load<U32>(source);
    if constexpr (kRunBits == 16) return U32(load_u16(source));
    // Four runs to each 16 bytes, and then one to each lane.
    const auto first_bit = U32((lane_numbers() & 3) * kRunBits);
    const U32 runs =
        shuffle_bytes(load_sixteens(source, kRunBits / 2), first_bit / 8 * 0x01010101 + 0x03020100);
    return kRunBits % 8 ? runs >> first_bit % 8 : runs;
  }

  static JQ_INLINE U32 field(U32 words, int i) { return words >> (i * kBits) & kMask; }
};

// Fields of 5 or 6 bits, two at the top of each half of a lane. Each 16 bytes of the result have 16
// fields, which begin `stride` bytes after those of the last.
template <int kBits, int... kHalves>
JQ_INLINE U16 load_pairs(const uint8_t* source, int stride,
                         std::integer_sequence<int, kHalves...>) {
  const U16 first_bit = {uint16_t(kHalves % 8 * 2 * kBits)...};
  const U16 to_top = {uint16_t(1 << (16 - 2 * kBits - kHalves * 2 * kBits % 8))...};
  return U16(shuffle_bytes(load_sixteens(source, stride), U32(first_bit / 8 * 0x0101 + 0x0100))) *
         to_top;
}
template <int kBits>
JQ_INLINE U16 load_pairs(const uint8_t* source, int stride) {
  return load_pairs<kBits>(source, stride, std::make_integer_sequence<int, 2 * kLanes>{});
}

// Fields of 5 or 6 bits, one at the bottom of each byte, with other bits above it.
template <int kBits>
JQ_INLINE U32 load_as_bytes(const uint8_t* source) {
  const U16 pairs = load_pairs<kBits>(source, 2 * kBits);
  return blend_bytes(pairs >> (16 - 2 * kBits), pairs >> (8 - kBits));
}

// How codes become integer levels in bytes.
struct ByteMapping {
  int32_t bias;
  uint32_t flip;  // For codes that are not looked up.
  uint8_t table[16];
};

// A load that takes several vectors once it is decoded. A lane has the same run in each of them.
template <int kCount>
struct Parts {
  U32 at[kCount];
};

// Has `move` exchange lanes or bytes among some loads, in each of their parts.
template <int kLoads, class Move>
JQ_INLINE void rearrange(U32 (&loads)[kLoads], Move move) {
  move(loads);
}
template <int kCount, int kLoads, class Move>
JQ_INLINE void rearrange(Parts<kCount> (&loads)[kLoads], Move move) {
  JQ_UNROLL for (int part = 0; part < kCount; ++part) {
    U32 vectors[kLoads];
    JQ_UNROLL for (int i = 0; i < kLoads; ++i) vectors[i] = loads[i].at[part];
    move(vectors);
    JQ_UNROLL for (int i = 0; i < kLoads; ++i) loads[i].at[part] = vectors[i];
  }
}

template <class Load>
JQ_INLINE void transpose_loads(Load (&loads)[kLanes]) {
  rearrange(loads, [](U32(&vectors)[kLanes]) JQ_INLINE_LAMBDA { transpose(vectors); });
}

}  // namespace jaxquant::JQ_BUILD
