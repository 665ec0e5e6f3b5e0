// A few neighbouring elements of an array, which move in the widest loads that their size allows.
#pragma once

#include "cuda/warp.h"

template <bool kFirst, typename First, typename Second>
struct Choose {
  using Type = First;
};
template <typename First, typename Second>
struct Choose<false, First, Second> {
  using Type = Second;
};

// The largest power of two that divides `bytes`, up to the widest load.
constexpr int alignment_of(int bytes) { return bytes % 16 ? bytes & -bytes : 16; }

// kCount fields of kBits each, as a little-endian bit stream of whole bytes.
template <int kBits, int kCount>
struct alignas(alignment_of(kBits* kCount / 8)) Fields {
  static constexpr int kBytes = kBits * kCount / 8;
  static constexpr int kWordBits = kBytes % 4 ? 8 * (kBytes & -kBytes) : 32;
  using Narrow = typename Choose<kWordBits == 8, uint8_t, uint16_t>::Type;
  using Word = typename Choose<kWordBits == 32, uint32_t, Narrow>::Type;

  Word words[8 * kBytes / kWordBits];

  // The `index`th such run of an array.
  static DEVICE Fields load(const void* array, uint64_t index) {
    return static_cast<const Fields*>(array)[index];
  }

  DEVICE void store(void* array, uint64_t index) const {
    static_cast<Fields*>(array)[index] = *this;
  }

  // At least `count` bits of the stream from `first` on, with anything above them.
  DEVICE uint32_t bits(int first, int count) const {
    uint32_t result = uint32_t(words[first / kWordBits]) >> first % kWordBits;
    UNROLL for (int i = first / kWordBits + 1; i * kWordBits < first + count; ++i) {
      result |= uint32_t(words[i]) << (i * kWordBits - first);
    }
    return result;
  }

  DEVICE uint32_t operator[](int i) const { return bits(i * kBits, kBits) & (~0u >> (32 - kBits)); }

  // For a field that is still zero, and a value that fits it.
  DEVICE void put(int i, uint32_t value) {
    const int first = i * kBits;
    words[first / kWordBits] |= Word(value << first % kWordBits);
    UNROLL for (int j = first / kWordBits + 1; j * kWordBits < first + kBits; ++j) {
      words[j] |= Word(value >> (j * kWordBits - first));
    }
  }
};

// Of eight fields, i and i + 4 at the bottom of a word's two halves, with anything above them.
template <int kBits>
DEVICE uint32_t pair_of(const Fields<kBits, 8>& fields, int i) {
  if constexpr (kBits == 4) return fields.words[0] >> 4 * i;
  constexpr int kInHalf = kBits <= 4 ? 4 : kBits <= 8 ? 2 : 1;
  const int first = i / kInHalf * kInHalf * kBits, count = kInHalf * kBits;
  const uint32_t halves =
      low_halves(fields.bits(first, count), fields.bits(first + 4 * kBits, count));
  return halves >> i % kInHalf * kBits;
}
