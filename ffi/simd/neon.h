// AArch64 NEON. scalar.h describes the functions.
#pragma once

#include <arm_neon.h>

#define JQ_HAS_FLOAT16
#define JQ_SIMD_IS_NEON

namespace jaxquant::JQ_BUILD {
constexpr int kLanes = 4;
constexpr int kRegisters = 32;
constexpr bool kIsVector = true;
}  // namespace jaxquant::JQ_BUILD

#include "simd/vector.h"

namespace jaxquant::JQ_BUILD {

JQ_INLINE I32 widen_unsigned(Bytes b) {
  return I32(vmovl_u16(vget_low_u16(vmovl_u8(vget_low_u8(uint8x16_t(b))))));
}
JQ_INLINE I32 widen_signed(Bytes b) {
  return I32(vmovl_s16(vget_low_s16(vmovl_s8(vget_low_s8(int8x16_t(b))))));
}
JQ_INLINE Bytes narrow(I32 v) {
  return Bytes(vqtbl1q_u8(uint8x16_t(v), uint8x16_t(vdupq_n_u32(0x0c080400))));
}

JQ_INLINE I32 load_u16(const uint8_t* p) { return I32(vmovl_u16(uint16x4_t(vld1_u8(p)))); }
JQ_INLINE I32 load_s16(const uint8_t* p) { return I32(vmovl_s16(int16x4_t(vld1_u8(p)))); }
JQ_INLINE void store_16(uint8_t* p, I32 v) { vst1_u8(p, uint8x8_t(vmovn_s32(int32x4_t(v)))); }

JQ_INLINE F32 load_f16(const uint8_t* p) { return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(p))); }
JQ_INLINE void store_f16(uint8_t* p, F32 v) { vst1_u8(p, vreinterpret_u8_f16(vcvt_f16_f32(v))); }

JQ_INLINE F32 round_even(F32 v) { return vrndnq_f32(v); }
JQ_INLINE F32 round_to_zero(F32 v) { return vrndq_f32(v); }
JQ_INLINE F32 round_down(F32 v) { return vrndmq_f32(v); }
JQ_INLINE F32 round_up(F32 v) { return vrndpq_f32(v); }

JQ_INLINE F32 min(F32 a, F32 b) { return vminq_f32(a, b); }
JQ_INLINE F32 max(F32 a, F32 b) { return vmaxq_f32(a, b); }
JQ_INLINE F32 fma(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }
JQ_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return fma(a, b, c); }

JQ_INLINE bool any(I32 mask) { return vmaxvq_u32(uint32x4_t(mask)); }
JQ_INLINE I32 to_int_or_limit(F32 v) { return I32(vcvtq_s32_f32(v)); }

JQ_INLINE U32 clamp_to_bytes(const I32 (&v)[4], int32_t low, int32_t high) {
  const auto halves = [=](I32 a, I32 b) {
    const int16x8_t both = vqmovn_high_s32(vqmovn_s32(int32x4_t(a)), int32x4_t(b));
    return uint8x16_t(vminq_s16(vmaxq_s16(both, vdupq_n_s16(low)), vdupq_n_s16(high)));
  };
  return U32(vuzp1q_u8(halves(v[0], v[1]), halves(v[2], v[3])));
}

JQ_INLINE I64 widening_product(I64 a, I64 b) {
  return I64(vmull_s32(vmovn_s64(int64x2_t(a)), vmovn_s64(int64x2_t(b))));
}

JQ_INLINE uint8x16_t bytes_of_lanes(I32 index) {
  return uint8x16_t(U32(index) * 0x04040404 + 0x03020100);
}
JQ_INLINE F32 permute(F32 v, I32 index) {
  return F32(vqtbl1q_u8(uint8x16_t(v), bytes_of_lanes(index)));
}

JQ_INLINE F32 gather_adjacent(const float* table, const I32& index) {
  return permute(load<F32>(table + index[0]), index - index[0]);
}

struct Table {
  uint8x16x4_t bytes;
};
JQ_INLINE F32 look_up(const Table& table, I32 index) {
  return F32(vqtbl4q_u8(table.bytes, bytes_of_lanes(index & 15)));
}

JQ_INLINE F32 look_up_four(const Table& table, I32 index) {
  return permute(F32(table.bytes.val[0]), index & 3);
}

JQ_INLINE U32 shuffle_bytes(U32 table, U32 index) {
  return U32(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(index)));
}

JQ_INLINE U32 load_sixteens(const uint8_t* p, int) { return load<U32>(p); }
JQ_INLINE U32 load_repeated(const uint8_t* p) { return load<U32>(p); }

JQ_INLINE U32 halves_to_bytes(U16 a, U16 b) { return U32(vuzp1q_u8(uint8x16_t(a), uint8x16_t(b))); }

}  // namespace jaxquant::JQ_BUILD
