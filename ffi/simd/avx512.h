// AVX-512 F, BW, DQ and VL, and VNNI if the build has it. scalar.h describes the functions.
#pragma once

// GCC 12 takes the deliberately undefined operands in its own intrinsics for mistakes.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#define JQ_HAS_FLOAT16
#define JQ_SIMD_IS_X86

namespace jaxquant::JQ_BUILD {
constexpr int kLanes = 16;
constexpr int kRegisters = 32;
constexpr bool kIsVector = true;
}  // namespace jaxquant::JQ_BUILD

#include "simd/vector.h"

namespace jaxquant::JQ_BUILD {

JQ_INLINE I32 widen_unsigned(Bytes b) { return I32(_mm512_cvtepu8_epi32(__m128i(b))); }
JQ_INLINE I32 widen_signed(Bytes b) { return I32(_mm512_cvtepi8_epi32(__m128i(b))); }
JQ_INLINE Bytes narrow(I32 v) { return Bytes(_mm512_cvtepi32_epi8(__m512i(v))); }

JQ_INLINE __m256i load_256(const uint8_t* p) {
  return _mm256_loadu_si256(reinterpret_cast<const __m256i_u*>(p));
}
JQ_INLINE void store_256(uint8_t* p, __m256i v) {
  _mm256_storeu_si256(reinterpret_cast<__m256i_u*>(p), v);
}

JQ_INLINE I32 load_u16(const uint8_t* p) { return I32(_mm512_cvtepu16_epi32(load_256(p))); }
JQ_INLINE I32 load_s16(const uint8_t* p) { return I32(_mm512_cvtepi16_epi32(load_256(p))); }
JQ_INLINE void store_16(uint8_t* p, I32 v) { store_256(p, _mm512_cvtepi32_epi16(__m512i(v))); }

JQ_INLINE F32 load_f16(const uint8_t* p) { return _mm512_cvtph_ps(load_256(p)); }
JQ_INLINE void store_f16(uint8_t* p, F32 v) {
  store_256(p, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

JQ_INLINE F32 round_even(F32 v) { return _mm512_roundscale_ps(v, _MM_FROUND_TO_NEAREST_INT); }
JQ_INLINE F32 round_to_zero(F32 v) { return _mm512_roundscale_ps(v, _MM_FROUND_TO_ZERO); }
JQ_INLINE F32 round_down(F32 v) { return _mm512_roundscale_ps(v, _MM_FROUND_TO_NEG_INF); }
JQ_INLINE F32 round_up(F32 v) { return _mm512_roundscale_ps(v, _MM_FROUND_TO_POS_INF); }

JQ_INLINE F32 min(F32 a, F32 b) { return _mm512_min_ps(a, b); }
JQ_INLINE F32 max(F32 a, F32 b) { return _mm512_max_ps(a, b); }
JQ_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
JQ_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return fma(a, b, c); }

JQ_INLINE bool any(I32 mask) { return _mm512_movepi32_mask(__m512i(mask)); }
JQ_INLINE I32 to_int_or_limit(F32 v) { return I32(_mm512_cvttps_epi32(v)); }

JQ_INLINE U32 clamp_to_bytes(const I32 (&v)[4], int32_t low, int32_t high) {
  const __m512i a = _mm512_packs_epi32(__m512i(v[0]), __m512i(v[1])),
                b = _mm512_packs_epi32(__m512i(v[2]), __m512i(v[3]));
  const __m512i lows = _mm512_set1_epi8(char(low)), highs = _mm512_set1_epi8(char(high));
  const __m512i bytes =
      low < 0 ? _mm512_min_epi8(_mm512_max_epi8(_mm512_packs_epi16(a, b), lows), highs)
              : _mm512_min_epu8(_mm512_max_epu8(_mm512_packus_epi16(a, b), lows), highs);
  // Packing works within each 128 bits.
  return U32(_mm512_permutexvar_epi32(
      __m512i(I32{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15}), bytes));
}

JQ_INLINE I64 widening_product(I64 a, I64 b) {
  return I64(_mm512_mul_epi32(__m512i(a), __m512i(b)));
}

JQ_INLINE F32 permute(F32 v, I32 index) { return _mm512_permutexvar_ps(__m512i(index), v); }

JQ_INLINE F32 gather_adjacent(const float* table, const I32& index) {
  return permute(load<F32>(table + index[0]), index - index[0]);
}

struct Table {
  F32 entries;
};
JQ_INLINE F32 look_up(const Table& table, I32 index) { return permute(table.entries, index); }
JQ_INLINE F32 look_up_four(const Table& table, I32 index) { return look_up(table, index); }

JQ_INLINE U32 shuffle_bytes(U32 table, U32 index) {
  return U32(_mm512_shuffle_epi8(__m512i(table), __m512i(index)));
}

JQ_INLINE U32 load_repeated(const uint8_t* p) {
  return U32(_mm512_broadcast_i32x4(__m128i(load<Bytes>(p))));
}
JQ_INLINE U32 load_sixteens(const uint8_t* p, int stride) {
  auto all = __m512i(load_repeated(p));
  all = _mm512_inserti32x4(all, __m128i(load<Bytes>(p + stride)), 1);
  all = _mm512_inserti32x4(all, __m128i(load<Bytes>(p + 2 * stride)), 2);
  return U32(_mm512_inserti32x4(all, __m128i(load<Bytes>(p + 3 * stride)), 3));
}

JQ_INLINE U32 halves_to_bytes(U16 a, U16 b) {
  return U32(_mm512_packus_epi16(__m512i(a), __m512i(b)));
}

// The sums of neighbouring products: of unsigned and signed bytes, saturated, and of signed halves.
JQ_INLINE U16 byte_pair_products(U32 a, U32 b) {
  return U16(_mm512_maddubs_epi16(__m512i(a), __m512i(b)));
}
JQ_INLINE U32 half_pair_products(U32 a, U32 b) {
  return U32(_mm512_madd_epi16(__m512i(a), __m512i(b)));
}
// The same for signed bytes. None of `a` may be -128, and then no sum saturates.
JQ_INLINE U16 signed_byte_pair_products(U32 a, U32 b) {
  return byte_pair_products(U32(I8(b) < 0 ? -U8(b) : U8(b)), U32(I8(b) < 0 ? -U8(a) : U8(a)));
}

#ifdef __AVX512VNNI__
JQ_INLINE U32 add_byte_quads(U32 sum, U32 a, U32 b) {
  return U32(_mm512_dpbusd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
}
#endif

}  // namespace jaxquant::JQ_BUILD
