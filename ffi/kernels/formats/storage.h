// Codes of 1 to 32 bits, to and from a bit stream. `i` counts elements, in whole vectors.
//
// The first code lies in the lowest bits. With the codes a, b, c and d, and bit 7 on the left:
//
//             byte 0     byte 1     byte 2
//   2 bits    ddccbbaa
//   3 bits    ccbbbaaa   ....dddc
//   4 bits    bbbbaaaa   ddddcccc
//   5 bits    bbbaaaaa   dcccccbb   ....dddd
//   6 bits    bbaaaaaa   ccccbbbb   ddddddcc
//
// A code that spans two bytes has its low bits in the first. Wider codes are little-endian.
#pragma once

#include "kernels/jobs.h"
#include "simd/simd.h"

namespace jaxquant::JQ_BUILD {

constexpr int even_byte(int i) { return 2 * i % 16; }
constexpr int three_bytes_to_four(int i) { return i / 4 * 3 + i % 4; }
constexpr int four_bytes_to_three(int i) { return (i / 3 * 4 + i % 3) % 16; }

// For a stream of 2- or 4-bit fields: in each lane, the word that holds its field.
template <int kBits>
JQ_INLINE U32 load_words(const uint8_t* source) {
  constexpr int kBytes = kLanes * kBits / 8;
  uint32_t first = 0;
  std::memcpy(&first, source, kBytes < 4 ? kBytes : 4);
  if constexpr (kBytes <= 4) return splat(first);
  return lane_numbers() < 8 ? splat(first) : splat(load<uint32_t>(source + 4));
}

// Each lane's field in its low bits, with other fields above.
template <int kBits>
JQ_INLINE U32 load_fields(const uint8_t* source) {
  return load_words<kBits>(source) >> U32(lane_numbers() * kBits & 31);
}

template <int kBits>
JQ_INLINE I32 load_extended_fields(const uint8_t* source, bool is_signed) {
  const U32 on_top = load_words<kBits>(source) << U32(32 - kBits - (lane_numbers() * kBits & 31));
  return is_signed ? I32(on_top) >> (32 - kBits) : I32(on_top >> (32 - kBits));
}

JQ_INLINE U32 load_sixes(const uint8_t* source) {
  const Bytes stream = load_bytes<kLanes * 6 / 8>(source);
  const auto q = ByteQuads(shuffle<three_bytes_to_four>(stream, stream));
  return U32(widen_unsigned(
      Bytes((q & 0x3f) | (q << 2 & 0x3f00) | (q << 4 & 0x3f0000) | (q << 6 & 0x3f000000))));
}

// Eight codes of 1, 3 or 5 bits fill as many bytes. So a vector of four may begin in mid-byte.
constexpr int kOddAtOnce = kLanes < 8 ? kLanes : 8;

template <int kBits>
JQ_INLINE U32 load_odd_fields(const uint8_t* stream, int64_t i) {
  U32 words = {};
  JQ_UNROLL for (int first = 0; first < kLanes; first += kOddAtOnce) {
    // Bytes that were copied into a word would have to be stored before it could be loaded.
    const uint8_t* source = stream + ((i + first) * kBits >> 3);
    uint64_t some = 0;
    JQ_UNROLL for (int b = 0; 8 * b < kOddAtOnce * kBits; ++b) some |= uint64_t{source[b]} << 8 * b;
    if (kLanes < 8) some >>= i & 4;
    JQ_UNROLL for (int half = 0; half < kOddAtOnce; half += 4) {
      words = lane_numbers() < first + half ? words : splat(uint32_t(some >> half * kBits));
    }
  }
  return words >> U32((lane_numbers() & 3) * kBits);
}

JQ_INLINE I32 load_odd_codes(int bits, bool is_signed, const uint8_t* stream, int64_t i) {
  const U32 fields = bits == 1   ? load_odd_fields<1>(stream, i)
                     : bits == 3 ? load_odd_fields<3>(stream, i)
                                 : load_odd_fields<5>(stream, i);
  const U32 on_top = fields << (32 - bits);
  return is_signed ? I32(on_top) >> (32 - bits) : I32(on_top >> (32 - bits));
}

// Extended with the sign for a signed type, and with zeros for any other.
JQ_INLINE I32 load_codes(Type type, const uint8_t* stream, int64_t i) {
  const bool is_signed = codec_of(type) == Codec::kSigned;
  switch (bits_of(type)) {
    case 1:
    case 3:
    case 5:
      return load_odd_codes(bits_of(type), is_signed, stream, i);
    case 2:
      return load_extended_fields<2>(stream + (i >> 2), is_signed);
    case 4:
      return load_extended_fields<4>(stream + (i >> 1), is_signed);
    case 6: {
      const U32 fields = load_sixes(stream + (i >> 2) * 3);
      return is_signed ? I32(fields << 26) >> 26 : I32(fields);
    }
    case 8: {
      const Bytes bytes = load_bytes<kLanes>(stream + i);
      return is_signed ? widen_signed(bytes) : widen_unsigned(bytes);
    }
    case 16:
      return is_signed ? load_s16(stream + 2 * i) : load_u16(stream + 2 * i);
    default:
      return load<I32>(stream + 4 * i);
  }
}

// Joins the low kBits of neighbouring bytes, which halves their number.
template <int kBits>
JQ_INLINE Bytes join_pairs(Bytes bytes) {
  constexpr uint16_t kMask = (1 << kBits) - 1;
  const auto pairs = BytePairs(bytes);
  const auto joined = Bytes((pairs & kMask) | (pairs >> (8 - kBits) & uint16_t{kMask << kBits}));
  return shuffle<even_byte>(joined, joined);
}

JQ_INLINE Bytes join_sixes(Bytes bytes) {
  const auto q = ByteQuads(bytes);
  const auto joined =
      Bytes((q & 0x3f) | (q >> 2 & 0xfc0) | (q >> 4 & 0x3f000) | (q >> 6 & 0xfc0000));
  return shuffle<four_bytes_to_three>(joined, joined);
}

// The low bits of kCount bytes. Four that begin in mid-byte must follow those before them.
template <int kCount>
JQ_NOINLINE void store_odd_codes(int bits, uint8_t* stream, int64_t i, Bytes bytes) {
  const uint64_t low_bits = ((uint64_t{1} << bits) - 1) * 0x0101010101010101;
  auto joined = ByteOctets(bytes) & low_bits;
  joined = (joined & 0x00ff00ff00ff00ff) | (joined & 0xff00ff00ff00ff00) >> (8 - bits);
  joined = (joined & 0x0000ffff0000ffff) | (joined & 0xffff0000ffff0000) >> (16 - 2 * bits);
  joined = (joined & 0xffffffff) | (kCount < 8 ? ByteOctets{} : joined >> 32 << 4 * bits);
  uint8_t* target = stream + (i * bits >> 3);
  JQ_UNROLL for (int first = 0; first < kCount; first += 8, target += bits) {
    uint64_t some = joined[first / 8];
    if (kCount < 8 && (i & 4)) some = some << 4 | (*target & 0xf);
    constexpr int kHere = kCount < 8 ? kCount : 8;
    bits == 1   ? std::memcpy(target, &some, 1)
    : bits == 3 ? std::memcpy(target, &some, (3 * kHere + 7) / 8)
                : std::memcpy(target, &some, (5 * kHere + 7) / 8);
  }
}

// Keeps each code's low bits.
JQ_INLINE void store_codes(Type type, uint8_t* stream, int64_t i, I32 codes) {
  switch (bits_of(type)) {
    case 1:
    case 3:
    case 5:
      return store_odd_codes<kLanes>(bits_of(type), stream, i, narrow(codes));
    case 2:
      return store_bytes<kLanes / 4>(stream + (i >> 2),
                                     join_pairs<4>(join_pairs<2>(narrow(codes))));
    case 4:
      return store_bytes<kLanes / 2>(stream + (i >> 1), join_pairs<4>(narrow(codes)));
    case 6:
      return store_bytes<kLanes * 6 / 8>(stream + (i >> 2) * 3, join_sixes(narrow(codes)));
    case 8:
      return store_bytes<kLanes>(stream + i, narrow(codes));
    case 16:
      return store_16(stream + 2 * i, codes);
    default:
      return store(stream + 4 * i, codes);
  }
}

// Keeps the low `bits` of a whole vector of bytes.
JQ_INLINE void store_byte_codes(int bits, uint8_t* stream, int64_t i, U32 bytes) {
  if (__builtin_expect(bits == 8, true)) return store(stream + i, bytes);
  if (bits == 4) {
    const U32 pairs = (bytes & 0x000f000f) | (bytes >> 4 & 0x00f000f0);
    return store_16(stream + (i >> 1), I32(pairs | pairs >> 8));
  }
  if (bits == 2) {
    const U32 pairs = (bytes & 0x00030003) | (bytes >> 6 & 0x000c000c);
    return store_bytes<kLanes>(stream + (i >> 2), narrow(I32(pairs | pairs >> 12)));
  }
  Bytes parts[kLanes / 4];
  store(parts, bytes);
  for (int part = 0; part < kLanes / 4; ++part, i += 16) {
    bits == 6 ? store_bytes<12>(stream + (i >> 2) * 3, join_sixes(parts[part]))
              : store_odd_codes<16>(bits, stream, i, parts[part]);
  }
}

}  // namespace jaxquant::JQ_BUILD
