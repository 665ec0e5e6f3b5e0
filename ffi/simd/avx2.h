// AVX2 with FMA, F16C and BMI2, and AVX-VNNI if the build has it. scalar.h describes the functions.
#pragma once

#include <immintrin.h>

#define JQ_HAS_FLOAT16
#define JQ_SIMD_IS_X86

namespace jaxquant::JQ_BUILD {
constexpr int kLanes = 8;
constexpr int kRegisters = 16;
constexpr bool kIsVector = true;
}  // namespace jaxquant::JQ_BUILD

#include "simd/vector.h"

namespace jaxquant::JQ_BUILD {

JQ_INLINE I32 widen_unsigned(Bytes b) { return I32(_mm256_cvtepu8_epi32(__m128i(b))); }
JQ_INLINE I32 widen_signed(Bytes b) { return I32(_mm256_cvtepi8_epi32(__m128i(b))); }
JQ_INLINE Bytes narrow(I32 v) {
  const __m256i low_bytes = _mm256_shuffle_epi8(__m256i(v), _mm256_set1_epi32(0x0c080400));
  return Bytes(_mm_unpacklo_epi32(_mm256_castsi256_si128(low_bytes),
                                  _mm256_extracti128_si256(low_bytes, 1)));
}

JQ_INLINE I32 load_u16(const uint8_t* p) {
  return I32(_mm256_cvtepu16_epi32(__m128i(load<Bytes>(p))));
}
JQ_INLINE I32 load_s16(const uint8_t* p) {
  return I32(_mm256_cvtepi16_epi32(__m128i(load<Bytes>(p))));
}
JQ_INLINE void store_16(uint8_t* p, I32 v) {
  const __m256i low_halves =
      _mm256_shuffle_epi8(__m256i(v), _mm256_set1_epi64x(0x0d0c090805040100));
  store(p, Bytes(_mm256_castsi256_si128(_mm256_permute4x64_epi64(low_halves, 0b1000))));
}

JQ_INLINE F32 load_f16(const uint8_t* p) { return _mm256_cvtph_ps(__m128i(load<Bytes>(p))); }
JQ_INLINE void store_f16(uint8_t* p, F32 v) {
  store(p, Bytes(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)));
}

JQ_INLINE F32 round_even(F32 v) { return _mm256_round_ps(v, _MM_FROUND_TO_NEAREST_INT); }
JQ_INLINE F32 round_to_zero(F32 v) { return _mm256_round_ps(v, _MM_FROUND_TO_ZERO); }
JQ_INLINE F32 round_down(F32 v) { return _mm256_round_ps(v, _MM_FROUND_TO_NEG_INF); }
JQ_INLINE F32 round_up(F32 v) { return _mm256_round_ps(v, _MM_FROUND_TO_POS_INF); }

JQ_INLINE F32 min(F32 a, F32 b) { return _mm256_min_ps(a, b); }
JQ_INLINE F32 max(F32 a, F32 b) { return _mm256_max_ps(a, b); }
JQ_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
JQ_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return fma(a, b, c); }

JQ_INLINE bool any(I32 mask) { return _mm256_movemask_ps(F32(mask)); }
JQ_INLINE I32 to_int_or_limit(F32 v) { return I32(_mm256_cvttps_epi32(v)); }

JQ_INLINE U32 clamp_to_bytes(const I32 (&v)[4], int32_t low, int32_t high) {
  const __m256i a = _mm256_packs_epi32(__m256i(v[0]), __m256i(v[1])),
                b = _mm256_packs_epi32(__m256i(v[2]), __m256i(v[3]));
  const __m256i lows = _mm256_set1_epi8(char(low)), highs = _mm256_set1_epi8(char(high));
  const __m256i bytes =
      low < 0 ? _mm256_min_epi8(_mm256_max_epi8(_mm256_packs_epi16(a, b), lows), highs)
              : _mm256_min_epu8(_mm256_max_epu8(_mm256_packus_epi16(a, b), lows), highs);
  // Packing works within each 128 bits.
  return U32(_mm256_permutevar8x32_epi32(bytes, __m256i(I32{0, 4, 1, 5, 2, 6, 3, 7})));
}

JQ_INLINE I64 widening_product(I64 a, I64 b) {
  return I64(_mm256_mul_epi32(__m256i(a), __m256i(b)));
}

JQ_INLINE F32 permute(F32 v, I32 index) { return _mm256_permutevar8x32_ps(v, __m256i(index)); }

// Each half by itself: AMD's processors move lanes between the halves at a quarter of the speed.
JQ_INLINE F32 gather_adjacent(const float* table, const I32& index) {
  const F32 near = _mm256_loadu2_m128(table + index[4], table + index[0]);
  return _mm256_permutevar_ps(near, __m256i(index - I32(_mm256_shuffle_epi32(__m256i(index), 0))));
}

struct Table {
  F32 low, high;
};
JQ_INLINE F32 look_up(const Table& table, I32 index) {
  return _mm256_blendv_ps(permute(table.low, index), permute(table.high, index),
                          F32(U32(index) << 28));
}

JQ_INLINE F32 look_up_four(const Table& table, I32 index) {
  return _mm256_permutevar_ps(table.low, __m256i(index));
}

JQ_INLINE U32 shuffle_bytes(U32 table, U32 index) {
  return U32(_mm256_shuffle_epi8(__m256i(table), __m256i(index)));
}

JQ_INLINE U32 load_sixteens(const uint8_t* p, int stride) {
  return U32(_mm256_set_m128i(__m128i(load<Bytes>(p + stride)), __m128i(load<Bytes>(p))));
}
JQ_INLINE U32 load_repeated(const uint8_t* p) {
  return U32(_mm256_broadcastsi128_si256(__m128i(load<Bytes>(p))));
}

JQ_INLINE U32 halves_to_bytes(U16 a, U16 b) {
  return U32(_mm256_packus_epi16(__m256i(a), __m256i(b)));
}

// The sums of neighbouring products: of unsigned and signed bytes, saturated, and of signed halves.
JQ_INLINE U16 byte_pair_products(U32 a, U32 b) {
  return U16(_mm256_maddubs_epi16(__m256i(a), __m256i(b)));
}
JQ_INLINE U32 half_pair_products(U32 a, U32 b) {
  return U32(_mm256_madd_epi16(__m256i(a), __m256i(b)));
}
// The same for signed bytes. None of `a` may be -128, and then no sum saturates.
JQ_INLINE U16 signed_byte_pair_products(U32 a, U32 b) {
  return byte_pair_products(U32(_mm256_abs_epi8(__m256i(b))),
                            U32(_mm256_sign_epi8(__m256i(a), __m256i(b))));
}

#ifdef __AVXVNNI__
JQ_INLINE U32 add_byte_quads(U32 sum, U32 a, U32 b) {
  return U32(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(a), __m256i(b)));
}
#endif

}  // namespace jaxquant::JQ_BUILD
