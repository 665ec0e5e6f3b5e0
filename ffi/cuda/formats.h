// A small decoder for each format. Each has kBits, the width that it is stored in, and some of:
//
//   value(code, table)  what a code stands for, as a float
//   code(value, ...)    the nearest code, the even one on a tie
//   pair(codes, table)  two levels, as bfloat16s, from the two codes of `pair_of`
#pragma once

#include "cuda/warp.h"

constexpr uint32_t kNan = 0x7fc00000, kInfinity = 0x7f800000, kSign = 0x80000000;
constexpr uint32_t kBothHalves = 0x10001;
constexpr uint32_t kMinusZeros = 0x8000 * kBothHalves;

// A level is a code's value over 2^kHeadroom, so that a group's sum cannot overflow unscaled.
constexpr int kHeadroom = 16;

constexpr uint32_t pair_of_powers(int exponent) { return ((127 + exponent) << 7) * kBothHalves; }

DEVICE float power_of_two(int exponent) { return as_float(uint32_t(127 + exponent) << 23); }
DEVICE uint32_t add_pairs(uint32_t a, uint32_t b) { return fma_pairs(a, pair_of_powers(0), b); }
DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) { return fma_pairs(a, b, kMinusZeros); }

struct Float32 {
  static constexpr int kBits = 32, kMantissaBits = 23, kLowestExponent = -126;
  static constexpr uint32_t kLargest = 0x7f7fffff, kNanCode = kNan;
  static DEVICE float value(uint32_t code) { return as_float(code); }
  static DEVICE uint32_t code(float value) { return as_bits(value); }
};

struct BFloat16 {
  static constexpr int kBits = 16, kMantissaBits = 7, kLowestExponent = -126;
  static constexpr uint32_t kLargest = 0x7f7f, kNanCode = 0x7fc0;
  static DEVICE float value(uint32_t code) { return as_float(code << 16); }
  static DEVICE uint32_t code(float value) { return to_bfloat16(value); }
};

struct Float16 {
  static constexpr int kBits = 16, kMantissaBits = 10, kLowestExponent = -14;
  static constexpr uint32_t kLargest = 0x7bff, kNanCode = 0x7e00;
  static DEVICE float value(uint32_t code) { return from_float16(uint16_t(code)); }
  static DEVICE uint32_t code(float value) { return to_float16(value); }
};

// e8m0.
struct PowerOfTwo {
  static constexpr int kBits = 8, kMantissaBits = 0;
  static constexpr uint32_t kNanCode = 255;
  static DEVICE float value(uint32_t code) {
    return as_float(code << 23 | (code == 0 || code == 255) << 22);
  }
};

enum class Kind { kInteger, kMinifloat, kTable };

template <int kStorageBits, bool kSigned>
struct Integer {
  static constexpr Kind kKind = Kind::kInteger;
  static constexpr int kBits = kStorageBits, kTerms = 1;

  static DEVICE float value(uint32_t code) {
    return kSigned ? float(int(code << (32 - kBits)) >> (32 - kBits)) : float(code);
  }

  // The last bit of the bfloat16 128 is worth 1, so seven bits of a code fit there.
  static DEVICE uint32_t pair(uint32_t codes) {
    constexpr uint32_t k128 = pair_of_powers(7 - kHeadroom), k256 = pair_of_powers(8 - kHeadroom);
    if constexpr (kBits < 8) {
      constexpr uint32_t kBias = k128 | (kSigned << (kBits - 1)) * kBothHalves;
      return add_pairs(and_xor(codes, ((1 << kBits) - 1) * kBothHalves, kBias),
                       kBias ^ kMinusZeros);
    }
    // The eighth lands in the exponent, and chooses between taking 128 and 256 away.
    const uint32_t low = and_xor(codes, 0x7f * kBothHalves, k128);
    const uint32_t high = and_xor(codes, k128 ^ k256, (kSigned ? k128 : k256) ^ kMinusZeros);
    return kSigned ? add_pairs(low, high) : add_pairs(add_pairs(low, high), k128);
  }
};

enum Specials { kNone, kFn, kIeee };  // As in `FloatFormat`.

// With the usual bias.
template <int kExponentBits, int kMantissa, Specials kSpecials>
struct Minifloat {
  static constexpr Kind kKind = Kind::kMinifloat;
  static constexpr int kMantissaBits = kMantissa, kBits = 1 + kExponentBits + kMantissaBits;
  static constexpr int kTerms = 1, kBias = (1 << (kExponentBits - 1)) - 1,
                       kLowestExponent = 1 - kBias;
  static constexpr uint32_t kMagnitude = (1 << (kBits - 1)) - 1;
  static constexpr uint32_t kLargest =
      kMagnitude - (kSpecials == kIeee ? 1 << kMantissaBits : kSpecials == kFn);
  static constexpr uint32_t kQuietNan = kLargest + 1 + (1 << (kMantissaBits - 1));
  static constexpr uint32_t kNanCode =
      kSpecials == kIeee ? kQuietNan : (kSpecials == kFn) * kMagnitude;

  // In a wider float's fields, a code is its value times a power of two, subnormals too.
  static DEVICE float value(uint32_t code) {
    const uint32_t magnitude = code & kMagnitude, sign = code << (32 - kBits) & kSign;
    if (magnitude > kLargest) {
      return as_float(kSpecials == kIeee && magnitude == kLargest + 1 ? sign | kInfinity : kNan);
    }
    return as_float(sign | magnitude << (23 - kMantissaBits)) * power_of_two(127 - kBias);
  }

  // It saturates. Adding a large power of two leaves the rounded significand in the last bits.
  static DEVICE uint32_t code(float x) {
    constexpr uint32_t kLowest = (127 + kLowestExponent) << 23;
    const float magnitude = fminf(fabsf(x), value(kLargest));
    const uint32_t binade = max(as_bits(magnitude) & kInfinity, kLowest);
    const uint32_t large = binade + ((23 - kMantissaBits) << 23);
    const uint32_t significand = as_bits(magnitude + as_float(large)) - large;
    const uint32_t rounded = significand + ((binade - kLowest) >> (23 - kMantissaBits));
    return x != x ? kNanCode : rounded | (as_bits(x) & kSign) >> (32 - kBits);
  }

  static DEVICE uint32_t pair(uint32_t codes) {
    static_assert(kSpecials == kNone || (kSpecials == kFn && kMantissaBits == 3 && kBits == 8));
    const uint32_t magnitudes =
        codes << (7 - kMantissaBits) & (kMagnitude << (7 - kMantissaBits)) * kBothHalves;
    const uint32_t small = and_xor(codes << (16 - kBits), kMinusZeros, magnitudes);
    const uint32_t levels = multiply_pairs(small, pair_of_powers(127 - kBias - kHeadroom));
    if constexpr (kSpecials == kNone) return levels;
    // NaN's code has become 480. Times 1.125 * 2^119 it alone overflows, and 0 times that is NaN.
    const uint32_t values = multiply_pairs(small, pair_of_powers(127 - kBias));
    return fma_pairs(multiply_pairs(values, pair_of_powers(119) + 16 * kBothHalves), 0, levels);
  }
};

// Any format whose codes are looked up. A product takes each level as a sum of kTerms bfloat16s.
template <int kStorageBits, int kTermCount = 1>
struct Table {
  static constexpr Kind kKind = Kind::kTable;
  static constexpr int kBits = kStorageBits, kTerms = kTermCount, kEntries = 1 << kBits;

  static DEVICE uint32_t pair(uint32_t codes, const uint16_t* table) {
    return low_halves(table[codes % kEntries], table[(codes >> 16) % kEntries]);
  }

  // Entry i takes what lies above edges[i].
  static DEVICE uint32_t code(float x, const float* edges) {
    x = x != x ? 0 : x;
    uint32_t index = 0;
    UNROLL for (int step = kEntries / 2; step > 0; step /= 2) {
      if (x > edges[index + step]) index += step;
    }
    return index;
  }
};
