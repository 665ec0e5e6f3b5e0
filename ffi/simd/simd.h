// The build's instruction set, and what the compiler's vector extensions give on top of any.
#pragma once

#include JQ_SIMD_HEADER

namespace jaxquant::JQ_BUILD {

// Subtracting zero broadcasts, and unlike adding it keeps the sign of -0.
JQ_INLINE F32 splat(float value) { return value - F32{}; }
JQ_INLINE I32 splat(int32_t value) { return value - I32{}; }
JQ_INLINE U32 splat(uint32_t value) { return value - U32{}; }

template <class T>
JQ_INLINE T min(T a, T b) {
  return a < b ? a : b;
}
template <class T>
JQ_INLINE T max(T a, T b) {
  return a > b ? a : b;
}
template <class T>
JQ_INLINE T clamp(T value, T low, T high) {
  return min(max(value, low), high);
}

JQ_INLINE F32 to_float(I32 v) { return __builtin_convertvector(v, F32); }
// Toward zero. The value must be in range.
JQ_INLINE I32 to_int(F32 v) { return __builtin_convertvector(v, I32); }

JQ_INLINE I32 magnitude_bits(F32 v) { return I32(v) & INT32_MAX; }
JQ_INLINE F32 abs(F32 v) { return F32(magnitude_bits(v)); }
// `magnitude` must not have a sign of its own.
JQ_INLINE F32 with_sign_of(F32 v, F32 magnitude) {
  return F32((I32(v) & INT32_MIN) | I32(magnitude));
}

template <int... kIndices>
JQ_INLINE I32 lane_numbers(std::integer_sequence<int, kIndices...>) {
  return I32{kIndices...};
}
JQ_INLINE I32 lane_numbers() { return lane_numbers(std::make_integer_sequence<int, kLanes>{}); }

template <int (*kSource)(int), class Vector, int... kIndices>
JQ_INLINE Vector shuffle(Vector a, Vector b, std::integer_sequence<int, kIndices...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kSource(kIndices)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){kSource(kIndices)...});
#endif
}

// Element i of the result is element kSource(i) of `a` followed by `b`.
template <int (*kSource)(int), class Vector>
JQ_INLINE Vector shuffle(Vector a, Vector b) {
  return shuffle<kSource>(a, b, std::make_integer_sequence<int, sizeof a / sizeof a[0]>{});
}

template <int kDistance>
constexpr int partner_lane(int i) {
  return i ^ kDistance;
}
template <int kFirst>
constexpr int zipped_lane(int i) {
  return kFirst + i / 2 + i % 2 * kLanes;
}

// Interleaves the lanes of `a` and `b`, in place.
template <class Vector>
JQ_INLINE void zip(Vector& a, Vector& b) {
  const Vector first = shuffle<zipped_lane<0>>(a, b);
  b = shuffle<zipped_lane<kLanes / 2>>(a, b);
  a = first;
}

// Lays out the first lane of every vector, then the second, and so on.
template <class Vector, int kCount>
JQ_INLINE void interleave(Vector (&vectors)[kCount]) {
  JQ_UNROLL for (int distance = kCount / 2; distance > 0; distance /= 2) {
    JQ_UNROLL for (int i = 0; i < kCount; ++i) {
      if (!(i & distance)) zip(vectors[i], vectors[i + distance]);
    }
  }
}

// `zip` for groups of four lanes, and for the lanes within each group.
template <int kFirst>
constexpr int zipped_four(int i) {
  return kFirst + i / 8 * 4 + i / 4 % 2 * kLanes + i % 4;
}
template <int kFirst>
constexpr int zipped_within_four(int i) {
  return i / 4 * 4 + kFirst + i % 4 / 2 + i % 2 * kLanes;
}

// `interleave` for as many vectors as lanes. It is faster, since few of its shuffles cross 128
// bits.
template <int kDistance = kLanes / 2, class Vector>
JQ_INLINE void transpose(Vector (&vectors)[kLanes]) {
  constexpr auto kFirst = kDistance >= 4 ? zipped_four<0> : zipped_within_four<0>;
  constexpr auto kSecond = kDistance >= 4 ? zipped_four<kLanes / 2> : zipped_within_four<2>;
  JQ_UNROLL for (int pair = 0; pair < kLanes / 2; ++pair) {
    const int i = pair / kDistance * 2 * kDistance + pair % kDistance;
    const Vector a = vectors[i], b = vectors[i + kDistance];
    vectors[i] = shuffle<kFirst>(a, b), vectors[i + kDistance] = shuffle<kSecond>(a, b);
  }
  if constexpr (kDistance > 1) transpose<kDistance / 2>(vectors);
}

template <int kDistance = kLanes / 2, class Vector, class Combine>
JQ_INLINE auto reduce(Vector v, Combine combine) {
  v = combine(v, shuffle<partner_lane<kDistance>>(v, v));
  if constexpr (kDistance == 1) {
    return v[0];
  } else {
    return reduce<kDistance / 2>(v, combine);
  }
}
template <class Vector>
JQ_INLINE auto reduce_add(Vector v) {
  return reduce(v, [](Vector a, Vector b) { return a + b; });
}
JQ_INLINE int32_t reduce_min(I32 v) {
  return reduce(v, [](I32 a, I32 b) { return min(a, b); });
}
JQ_INLINE int32_t reduce_max(I32 v) {
  return reduce(v, [](I32 a, I32 b) { return max(a, b); });
}

template <int kFirst>
constexpr int every_other_lane(int i) {
  return kFirst + 2 * i;
}

// Undoes `interleave`.
template <class Vector, int kCount>
JQ_INLINE void deinterleave(Vector (&vectors)[kCount]) {
  JQ_UNROLL for (int distance = 1; distance < kCount; distance *= 2) {
    JQ_UNROLL for (int i = 0; i < kCount; ++i) {
      if (i & distance) continue;
      const Vector a = vectors[i], b = vectors[i + distance];
      vectors[i] = shuffle<every_other_lane<0>>(a, b);
      vectors[i + distance] = shuffle<every_other_lane<1>>(a, b);
    }
  }
}

template <int kFirst>
constexpr int zipped_byte(int i) {
  return i / 16 * 16 + kFirst + i % 16 / 2 + i % 2 * 4 * kLanes;
}

// `zip` for bytes, within each 16 of them.
JQ_INLINE void zip_bytes(U32& a, U32& b) {
  const U8 first = shuffle<zipped_byte<0>>(U8(a), U8(b));
  b = U32(shuffle<zipped_byte<8>>(U8(a), U8(b)));
  a = U32(first);
}

// Within each 16 bytes, lane l of vector v becomes byte 4 v + l of all four.
JQ_INLINE void zip_four(U32 (&vectors)[4]) {
  zip_bytes(vectors[0], vectors[2]), zip_bytes(vectors[1], vectors[3]);
  zip_bytes(vectors[0], vectors[1]), zip_bytes(vectors[2], vectors[3]);
}

// Within each 16 bytes, byte b of lane l becomes byte l of lane b.
JQ_INLINE U32 transpose_bytes(U32 v) {
  return shuffle_bytes(v, U32((lane_numbers() & 3) * 0x01010101 + 0x0c080400));
}

// Byte `index` of each lane, in one instruction.
JQ_INLINE I32 byte_of_lanes(U32 v, int index) {
  if (!kIsVector || index % 3 == 0) return I32(v >> 8 * index & 0xff);
  return I32(shuffle_bytes(v, U32((lane_numbers() & 3) * 4 + index) | 0x80808000));
}

constexpr int low_then_high_byte(int i) { return i + i % 2 * 4 * kLanes; }

// In each half of a lane, the low byte from one vector and the high byte from the other.
JQ_INLINE U32 blend_bytes(U16 low, U16 high) {
  return U32(shuffle<low_then_high_byte>(U8(low), U8(high)));
}

// Zero in the lanes from `count` on.
JQ_INLINE F32 first_lanes(F32 v, int64_t count) {
  return __builtin_expect(count >= kLanes, true) ? v : lane_numbers() < int32_t(count) ? v : F32{};
}

// Every other lane of both operands, without leaving a group of four.
template <int kFirst>
constexpr int every_other_of_four(int i) {
  return i / 4 * 4 + i % 4 / 2 * kLanes + i % 2 * 2 + kFirst;
}
template <int kFirst>
constexpr int every_other_four(int i) {
  return (i / 4 * 2 + kFirst) * 4 + i % 4;
}

// Lane i of the result reduces vectors[i]. This takes a third of the work of one at a time.
template <class Vector, class Combine>
JQ_INLINE Vector reduce_each(Vector (&vectors)[kLanes], Combine combine) {
  JQ_UNROLL for (int count = kLanes / 2; count > 0; count /= 2) {
    JQ_UNROLL for (int i = 0; i < count; ++i) {
      const Vector a = vectors[2 * i], b = vectors[2 * i + 1];
      vectors[i] = count >= kLanes / 4 ? combine(shuffle<every_other_of_four<0>>(a, b),
                                                 shuffle<every_other_of_four<1>>(a, b))
                                       : combine(shuffle<every_other_four<0>>(a, b),
                                                 shuffle<every_other_four<1>>(a, b));
    }
  }
  return vectors[0];
}

JQ_INLINE F32 gather(const float* table, I32 index) {
  F32 entries = {};
  JQ_UNROLL for (int i = 0; i < kLanes; ++i) entries[i] = table[index[i]];
  return entries;
}

// Reads exactly kCount bytes. The rest of the result means nothing.
template <int kCount>
JQ_INLINE Bytes load_bytes(const uint8_t* source) {
  if constexpr (kCount == 16) return load<Bytes>(source);
  if constexpr (kCount == 4) return Bytes(load<uint32_t>(source) - ByteQuads{});
  uint64_t low = 0, high = 0;
  std::memcpy(&low, source, kCount < 8 ? kCount : 8);
  if constexpr (kCount > 8) std::memcpy(&high, source + 8, kCount - 8);
  return Bytes(ByteOctets{low, high});
}

template <int kCount>
JQ_INLINE void store_bytes(uint8_t* target, Bytes bytes) {
  std::memcpy(target, &bytes, kCount);
}

}  // namespace jaxquant::JQ_BUILD
