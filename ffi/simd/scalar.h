// Plain C++, one lane at a time. It runs anywhere, and says what each function must do.
#pragma once

namespace jaxquant::JQ_BUILD {
// Four lanes, because that many codes of any even width fill whole bytes.
constexpr int kLanes = 4;
constexpr int kRegisters = 16;
constexpr bool kIsVector = false;
}  // namespace jaxquant::JQ_BUILD

#include "simd/vector.h"

namespace jaxquant::JQ_BUILD {

template <class Vector, class Lane>
JQ_INLINE Vector from_lanes(Lane lane) {
  return Vector{lane(0), lane(1), lane(2), lane(3)};
}

JQ_INLINE I32 widen_unsigned(Bytes b) { return I32{b[0], b[1], b[2], b[3]}; }
JQ_INLINE I32 widen_signed(Bytes b) {
  return from_lanes<I32>([&](int i) { return int32_t{int8_t(b[i])}; });
}
// Narrowing keeps the low bits.
JQ_INLINE Bytes narrow(I32 v) {
  return Bytes{uint8_t(v[0]), uint8_t(v[1]), uint8_t(v[2]), uint8_t(v[3])};
}

JQ_INLINE I32 load_u16(const uint8_t* p) {
  return from_lanes<I32>([&](int i) { return int32_t{load<uint16_t>(p + 2 * i)}; });
}
JQ_INLINE I32 load_s16(const uint8_t* p) {
  return from_lanes<I32>([&](int i) { return int32_t{load<int16_t>(p + 2 * i)}; });
}
JQ_INLINE void store_16(uint8_t* p, I32 v) {
  for (int i = 0; i < kLanes; ++i) store(p + 2 * i, uint16_t(v[i]));
}

template <class Function>
JQ_INLINE F32 each_lane(F32 v, Function f) {
  return from_lanes<F32>([&](int i) { return f(v[i]); });
}
JQ_INLINE F32 round_even(F32 v) {
  return each_lane(v, [](float x) { return __builtin_rintf(x); });
}
JQ_INLINE F32 round_to_zero(F32 v) {
  return each_lane(v, [](float x) { return __builtin_truncf(x); });
}
JQ_INLINE F32 round_down(F32 v) {
  return each_lane(v, [](float x) { return __builtin_floorf(x); });
}
JQ_INLINE F32 round_up(F32 v) {
  return each_lane(v, [](float x) { return __builtin_ceilf(x); });
}

// Neither operand may be NaN, and a tie between -0 and +0 may go either way.
JQ_INLINE F32 min(F32 a, F32 b) { return a < b ? a : b; }
JQ_INLINE F32 max(F32 a, F32 b) { return a > b ? a : b; }

// a * b + c, rounded once.
JQ_INLINE F32 fma(F32 a, F32 b, F32 c) {
  return from_lanes<F32>([&](int i) { return __builtin_fmaf(a[i], b[i], c[i]); });
}
// a * b + c, rounded once or twice, whichever is faster.
JQ_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return a * b + c; }

JQ_INLINE bool any(I32 mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }

// Toward zero. A value out of range gives INT32_MIN or the nearer limit, and NaN INT32_MIN or 0.
JQ_INLINE I32 to_int_or_limit(F32 v) {
  return from_lanes<I32>(
      [&](int i) { return __builtin_fabsf(v[i]) < 0x1p31f ? int32_t(v[i]) : INT32_MIN; });
}

// A byte for each lane of `v`, in order. The range must be one of int8 or one of uint8.
JQ_INLINE U32 clamp_to_bytes(const I32 (&v)[4], int32_t low, int32_t high) {
  return from_lanes<U32>([&](int i) {
    return ByteQuads(narrow(v[i] < low ? low - I32{} : v[i] > high ? high - I32{} : v[i]))[0];
  });
}

// Both operands must fit in 32 bits.
JQ_INLINE I64 widening_product(I64 a, I64 b) { return a * b; }

// Lane i of the result is lane index[i] of `v`, which must exist.
JQ_INLINE F32 permute(F32 v, I32 index) {
  return from_lanes<F32>([&](int i) { return v[index[i]]; });
}

// table[index[i]], for indices that rise by 0 or 1 a lane. It may read a vector from each on.
JQ_INLINE F32 gather_adjacent(const float* table, const I32& index) {
  return permute(load<F32>(table + index[0]), index - index[0]);
}

// Sixteen floats, indexed by the low four bits of each lane.
struct Table {
  float entries[16];
};
JQ_INLINE F32 look_up(const Table& table, I32 index) {
  return from_lanes<F32>([&](int i) { return table.entries[index[i] & 15]; });
}
// The same, for a table that repeats after four.
JQ_INLINE F32 look_up_four(const Table& table, I32 index) { return look_up(table, index); }

// Byte i of the result is byte index[i], which is under 16, of the same 16 bytes of `table`.
// On the other instruction sets, an index of 128 also gives 0.
JQ_INLINE U32 shuffle_bytes(U32 table, U32 index) {
  U8 bytes = {};
  for (int i = 0; i < 16; ++i) bytes[i] = U8(table)[U8(index)[i]];
  return U32(bytes);
}

// Each 16 bytes of the result come from `stride` bytes further on than the last, or from the same.
JQ_INLINE U32 load_sixteens(const uint8_t* p, int /* stride */) { return load<U32>(p); }
JQ_INLINE U32 load_repeated(const uint8_t* p) { return load<U32>(p); }

// Within each 16 bytes, the halves of `a` and then those of `b` as bytes. They must be under 256.
JQ_INLINE U32 halves_to_bytes(U16 a, U16 b) {
  U8 bytes = {};
  for (int i = 0; i < 8; ++i) bytes[i] = uint8_t(a[i]), bytes[i + 8] = uint8_t(b[i]);
  return U32(bytes);
}

}  // namespace jaxquant::JQ_BUILD
