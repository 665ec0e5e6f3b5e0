// AVX-512 and VNNI in terms of AVX2, by SIMDe. tools/test_build.sh includes this first.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#ifdef JQ_EMULATES_VNNI
#define __AVX512VNNI__
#endif

// What SIMDe 0.7 lacks.
#define JQ_LANES(type) type __attribute__((vector_size(16 * sizeof(type))))
#define JQ_CONVERT(v, from, to) __builtin_convertvector((JQ_LANES(from))(v), JQ_LANES(to))
#define _mm512_cvtepi8_epi32(v) JQ_CONVERT(v, int8_t, int32_t)
#define _mm512_cvtepu8_epi32(v) JQ_CONVERT(v, uint8_t, int32_t)
#define _mm512_cvtepi16_epi32(v) JQ_CONVERT(v, int16_t, int32_t)
#define _mm512_cvtepu16_epi32(v) JQ_CONVERT(v, uint16_t, int32_t)
#define _mm512_cvtepi32_epi8(v) JQ_CONVERT(v, int32_t, int8_t)
#define _mm512_cvtepi32_epi16(v) __m256i(JQ_CONVERT(v, int32_t, int16_t))

#define JQ_BY_HALVES(Whole, Half, Part, v, expression) \
  [](auto whole) {                                     \
    Part parts[2];                                     \
    Half halves[2];                                    \
    __builtin_memcpy(parts, &whole, sizeof whole);     \
    for (int i = 0; i < 2; ++i) {                      \
      const Part part = parts[i];                      \
      halves[i] = expression;                          \
    }                                                  \
    Whole result;                                      \
    __builtin_memcpy(&result, halves, sizeof result);  \
    return result;                                     \
  }(v)
#define _mm512_cvtph_ps(v) JQ_BY_HALVES(__m512, __m256, __m128i, v, _mm256_cvtph_ps(part))
#define _mm512_cvtps_ph(v, mode) \
  JQ_BY_HALVES(__m256i, __m128i, __m256, v, _mm256_cvtps_ph(part, mode))
#define _mm512_cvttps_epi32(v) JQ_BY_HALVES(__m512i, __m256i, __m256, v, _mm256_cvttps_epi32(part))
// Its own goes through a product and back, which is not exact.
#undef _mm512_roundscale_ps
#define _mm512_roundscale_ps(v, mode) \
  JQ_BY_HALVES(__m512, __m256, __m256, v, _mm256_round_ps(part, mode))
// Its alias has the wrong arguments.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16
