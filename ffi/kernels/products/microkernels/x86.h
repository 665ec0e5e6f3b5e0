// AVX2 and AVX-512, with and without VNNI. The register tile, MR x NR, is 6 x 64 on AVX-512
// and 6 x 16 on AVX2. microkernel.h describes the members.
#pragma once

namespace jaxquant::JQ_BUILD {

template <class Dot>
struct X86Dot : QuadDot<Dot> {
  static constexpr int kMR = 6, kNRVectors = kRegisters / 8;
  static constexpr bool kTakesUnsigned = true;
};

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)

struct WideDot : X86Dot<WideDot> {
  static JQ_INLINE U32 add(U32 sum, U32 w, U32 x) { return add_byte_quads(sum, w, x); }
};
using NarrowDot = WideDot;
using MiddleDot = WideDot;
using RectifiedDot = WideDot;
using SymmetricDot = WideDot;

#else

// Sums stay in 16 bits, two to a lane, so a quad takes two instructions. They may wrap on the way,
// but in the end each holds 16 products of at most 15 * 128.
struct NarrowDot : X86Dot<NarrowDot> {
  static constexpr int64_t kMaxSegment = 32;

  static JQ_INLINE uint32_t start(uint32_t low, uint32_t high) {
    return (low & 0xffff) | high << 16;
  }
  static JQ_INLINE U32 add(U32 sum, U32 w, U32 x) {
    return U32(U16(sum) + byte_pair_products(w, x));
  }
  static JQ_INLINE U32 times(U32 sum, uint32_t factor) { return U32(U16(sum) * uint16_t(factor)); }
  static JQ_INLINE U32 widened(U32 sum) { return half_pair_products(sum, splat(0x00010001u)); }
};

// Whatever the inputs, 16 products with 5-bit codes, or 8 with 6-bit ones, span less than 2^16.
struct MiddleDot : NarrowDot {
  static constexpr bool kIsCentred = true;
};

// Two products of whole bytes would saturate 16 bits, so each byte is given 16 of its own.
struct WideDot : X86Dot<WideDot> {
  static constexpr int kParts = 2;
  static constexpr int64_t kMaxSegment = 2 * kKCWords;

  static JQ_INLINE U32 weights(U32 quad, int part) {
    return part ? U32(U16(quad) >> 8) : quad & 0x00ff00ff;
  }
  static JQ_INLINE U32 inputs(U32 quad, int part) {
    return U32(I16(part ? U16(quad) : U16(quad) << 8) >> 8);
  }
  static JQ_INLINE U32 add(U32 sum, U32 w, U32 x) { return sum + half_pair_products(w, x); }
};

// With 7 bits of input they do not, so a quad takes three instructions in place of four.
struct RectifiedDot : X86Dot<RectifiedDot> {
  static constexpr bool kTakesUnsigned = false;
  // The same segments round alike, so a result does not depend on the signs of other inputs.
  static constexpr int64_t kMaxSegment = WideDot::kMaxSegment;
  static constexpr int kMR = kRegisters == 16 ? 5 : 6;  // The ones need a register.

  static JQ_INLINE U32 add(U32 sum, U32 w, U32 x) {
    return sum + half_pair_products(U32(byte_pair_products(x, w)), splat(0x00010001u));
  }
};

// Nor with the inputs' magnitudes, whose signs go to the weights. That takes four instructions, as
// `WideDot` does, but the weights need no widening, which a stream would do for each product.
struct SymmetricDot : X86Dot<SymmetricDot> {
  static constexpr bool kTakesUnsigned = false;

  static JQ_INLINE U32 add(U32 sum, U32 w, U32 x) {
    return sum + half_pair_products(U32(signed_byte_pair_products(w, x)), splat(0x00010001u));
  }
};

#endif

}  // namespace jaxquant::JQ_BUILD
