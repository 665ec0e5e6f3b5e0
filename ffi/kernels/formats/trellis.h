// Trellis codes. With u for the low bit of a code c, and indices that wrap around in each word,
//
//   level[i] = (u[i - 1] ? -1 : 1) * table[c[i] ^ u[i - 2]]
//
// A load holds whole words, and none lies across two groups of 16 bytes. So one byte shuffle puts
// beside each code those before it, and another looks up its level.
#pragma once

#include "kernels/formats/packing.h"

namespace jaxquant::JQ_BUILD {

// For each byte: an entry of a table, and in the top bit of `sign` whether it is negated.
struct TrellisKey {
  U32 index, sign;
};

template <int kBits>
class TrellisPacking : public Packing<kBits> {
 public:
  static constexpr int kQuads = Packing<kBits>::kRun / 4;

 protected:
  // Below 4 bits, an index has room for the sign. Even and odd codes put it where that is
  // cheapest, so each have their own table.
  static constexpr bool kTablesHaveSigns = kBits < 4;
  static constexpr int kTables = kTablesHaveSigns ? 2 : 1;

  static JQ_INLINE U32 byte_numbers() { return U32(lane_numbers() & 3) * 0x04040404 + 0x03020100; }

  // What the entries of one of those tables are, in terms of the format's.
  static JQ_INLINE TrellisKey entries_of(int odd) {
    const U32 entries = byte_numbers();
    if (!kTablesHaveSigns) return {entries, U32{}};
    return {entries >> (odd ? 4 - kBits : 0) & Packing<kBits>::kMask * 0x01010101,
            entries << (odd ? 7 : 7 - kBits)};
  }

  // The keys of each quad. With kForZip, they lie where `zip_bytes` takes them back to their lanes.
  template <bool kForZip>
  static JQ_INLINE void load_keys(const uint8_t* source, TrellisKey (&keys)[kQuads]) {
    constexpr uint32_t kEach = 0x01010101, kInWord = (kTrellisWord / kQuads - 1) * kEach;
    const auto lane = U32(lane_numbers());
    const U32 order = kForZip ? ((lane & 1) * 8 + (lane & 2)) * kEach + 0x05040100 : byte_numbers();
    const U32 stored = kBits == 3 ? load_as_bytes<6>(source) : load<U32>(source);
    const U32 own = kForZip ? shuffle_bytes(stored, order) : stored;
    const U32 before = shuffle_bytes(stored, ((order + kInWord) & kInWord) | (order & ~kInWord));
    if constexpr (kBits == 4) {
      const U32 both = own ^ (before & 0x11 * kEach);
      keys[0] = {both & 0xf * kEach, before << 3};
      keys[1] = {both >> 4 & 0xf * kEach, own << 7};
    } else if constexpr (kBits == 3) {
      const U32 low_bits = before & 0b1001 * kEach;
      keys[0] = {(own & 0b111 * kEach) ^ low_bits, U32{}};
      keys[1] = {((own ^ low_bits) >> 2 & 0b1110 * kEach) | (own & kEach), U32{}};
    } else {
      const U32 pairs[] = {before >> 4, own, own >> 4};
      JQ_UNROLL for (int i = 0; i < 2; ++i) {
        keys[2 * i] = {(pairs[i + 1] & 0b0011 * kEach) ^ (pairs[i] & 0b0101 * kEach), U32{}};
        keys[2 * i + 1] = {(pairs[i + 1] & 0b1101 * kEach) ^ (pairs[i] & 0b0100 * kEach), U32{}};
      }
    }
  }
};

// Modulo 256, a level with a bias of 128 is negated like one without. No other bias would do.
JQ_INLINE ByteMapping trellis_mapping(const Format& format, bool is_unsigned) {
  ByteMapping mapping = {is_unsigned ? 128 : 0, 0, {}};
  for (int code = 0; code < 1 << bits_of(format.type); ++code)
    mapping.table[code] = uint8_t(int32_t(format.codebook->entries[code]) + mapping.bias);
  return mapping;
}

// To bytes, like `ByteLevels`.
template <int kBits>
class TrellisBytes : public TrellisPacking<kBits> {
  using Base = TrellisPacking<kBits>;

 public:
  JQ_INLINE explicit TrellisBytes(const ByteMapping& mapping) {
    JQ_UNROLL for (int odd = 0; odd < Base::kTables; ++odd) {
      tables_[odd] = signed_entries(load_repeated(mapping.table), Base::entries_of(odd));
    }
  }

  JQ_INLINE Parts<Base::kQuads> bytes(const uint8_t* source) const {
    TrellisKey keys[Base::kQuads];
    Base::template load_keys<false>(source, keys);
    Parts<Base::kQuads> quads;
    JQ_UNROLL for (int i = 0; i < Base::kQuads; ++i) {
      const U32 table = tables_[i % Base::kTables];
      quads.at[i] = Base::kTablesHaveSigns ? shuffle_bytes(table, keys[i].index)
                                           : signed_entries(table, keys[i]);
    }
    return quads;
  }

  JQ_INLINE U32 quad(const Parts<Base::kQuads>& quads, int i) const { return quads.at[i]; }

 private:
  static JQ_INLINE U32 signed_entries(U32 table, TrellisKey key) {
    const auto entries = U8(shuffle_bytes(table, key.index));
    return U32(I8(key.sign) < 0 ? -entries : entries);
  }

  U32 tables_[Base::kTables];
};

// To floats. A level is exact in bfloat16, whose two bytes each have a table.
template <int kBits>
class TrellisLevels : public TrellisPacking<kBits> {
  using Base = TrellisPacking<kBits>;
  using Halves = Parts<2 * Base::kQuads>;

 public:
  JQ_INLINE explicit TrellisLevels(const Format& format) {
    uint8_t low[16], high[16];
    for (int code = 0; code < 16; ++code) {
      const auto bits = load<uint32_t>(format.codebook->entries + code);
      low[code] = uint8_t(bits >> 16), high[code] = uint8_t(bits >> 24);
    }
    JQ_UNROLL for (int odd = 0; odd < Base::kTables; ++odd) {
      const TrellisKey entries = Base::entries_of(odd);
      low_[odd] = shuffle_bytes(load_repeated(low), entries.index);
      high_[odd] = shuffle_bytes(load_repeated(high), entries.index) ^ (entries.sign & kTopBits);
    }
  }

  // Parts 2 q and 2 q + 1 have the first two and the last two levels of quad q.
  JQ_INLINE Halves words(const uint8_t* source) const {
    TrellisKey keys[Base::kQuads];
    Base::template load_keys<true>(source, keys);
    Halves halves;
    JQ_UNROLL for (int q = 0; q < Base::kQuads; ++q) {
      U32 low = shuffle_bytes(low_[q % Base::kTables], keys[q].index);
      U32 high = shuffle_bytes(high_[q % Base::kTables], keys[q].index) ^ (keys[q].sign & kTopBits);
      zip_bytes(low, high);
      halves.at[2 * q] = low, halves.at[2 * q + 1] = high;
    }
    return halves;
  }

  JQ_INLINE F32 origin(F32) const { return F32{}; }
  JQ_INLINE F32 level(const Halves& halves, int i, F32) const {
    const int byte = i / Base::kQuads;
    const U32 pair = halves.at[i % Base::kQuads * 2 + byte / 2];
    return F32(byte % 2 ? pair & 0xffff0000 : pair << 16);
  }

 private:
  static constexpr uint32_t kTopBits = 0x80808080;

  U32 low_[Base::kTables], high_[Base::kTables];
};

// To int8, in the order of the codes.
template <int kBits>
class OrderedTrellisLevels : public Packing<kBits> {
 public:
  struct Levels {
    uint8_t bytes[Packing<kBits>::kCodes];
  };

  JQ_INLINE explicit OrderedTrellisLevels(const Format& format)
      : bytes_(trellis_mapping(format, false)) {}

  JQ_INLINE Levels words(const uint8_t* source) const {
    constexpr int kQuads = TrellisBytes<kBits>::kQuads;
    Parts<kQuads> quads = bytes_.bytes(source);
    if constexpr (kQuads == 4) {
      zip_four(quads.at);
    } else {
      zip_bytes(quads.at[0], quads.at[1]);
    }
    Levels levels;
    JQ_UNROLL for (int i = 0; i < kQuads * kLanes / 4; ++i) {
      const auto* sixteens = reinterpret_cast<const uint8_t*>(&quads.at[i % kQuads]);
      store(levels.bytes + 16 * i, load<Bytes>(sixteens + i / kQuads * 16));
    }
    return levels;
  }

  JQ_INLINE F32 origin(F32) const { return F32{}; }

 private:
  TrellisBytes<kBits> bytes_;
};

template <int kBits>
JQ_INLINE F32 level_in_order(const OrderedTrellisLevels<kBits>&,
                             const typename OrderedTrellisLevels<kBits>::Levels& levels, int i,
                             F32) {
  return to_float(load_codes(kS8, levels.bytes, i * kLanes));
}

}  // namespace jaxquant::JQ_BUILD
