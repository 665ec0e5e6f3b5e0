// The levels of each format, from the loads that packing.h describes.
#pragma once

#include "kernels/formats/packing.h"
#include "kernels/formats/trellis.h"

namespace jaxquant::JQ_BUILD {

// What makes a signed code an unsigned one, 2^(bits - 1) larger, in every field of a word.
JQ_INLINE uint32_t sign_bits(Type type) {
  if (codec_of(type) != Codec::kSigned) return 0;
  uint32_t bits = 0;
  for (int top = bits_of(type) - 1; top < 32; top += bits_of(type)) bits |= 1u << top;
  return bits;
}

// To floats. `level(words, i, origin(z))` is exactly the value of each run's code i, less z.

template <int kBits>
class IntegerLevels : public Packing<kBits> {
 public:
  JQ_INLINE explicit IntegerLevels(const Format& format)
      : flip_(sign_bits(format.type)), base_(0x1p23f + float(flip_ & Packing<kBits>::kMask)) {}

  JQ_INLINE U32 words(const uint8_t* source) const { return Packing<kBits>::words(source) ^ flip_; }
  JQ_INLINE F32 origin(F32 zero_point) const { return zero_point + base_; }
  // Under the exponent of 2^23, a field counts in ones.
  JQ_INLINE F32 level(U32 words, int i, F32 origin) const {
    return F32(Packing<kBits>::field(words, i) | U32(splat(0x1p23f))) - origin;
  }

 private:
  uint32_t flip_;
  float base_;
};

// Signed integers without zero points take one instruction less.
template <int kBits>
class SignedLevels : public Packing<kBits> {
 public:
  JQ_INLINE F32 origin(F32) const { return F32{}; }
  JQ_INLINE F32 level(U32 words, int i, F32) const {
    return to_float(I32(words << (32 - (i + 1) * kBits)) >> (32 - kBits));
  }
};

// Any format of up to 4 bits, without zero points.
template <int kBits>
class TableLevels : public Packing<kBits> {
 public:
  JQ_INLINE explicit TableLevels(const Format& format) {
    // A look-up sees four bits, and those beyond the code's own must not matter.
    const Coder coder(format);
    float entries[16];
    for (int i = 0; i < 16; i += kLanes) {
      const I32 codes = (lane_numbers() + i) & int32_t(Packing<kBits>::kMask);
      const auto sign = int32_t(sign_bits(format.type) & Packing<kBits>::kMask);
      store(entries + i, coder.value_of(format.type, (codes ^ sign) - sign));
    }
    table_ = load<Table>(entries);
    for (int i = 0; kByBytes && i < 4 * 32; ++i)
      planes_[i / 32][i % 32] = uint8_t(load<uint32_t>(entries + i % 16) >> i / 32 * 8);
  }

  JQ_INLINE F32 origin(F32) const { return F32{}; }
  JQ_INLINE F32 level(U32 words, int i, F32) const {
    if constexpr (kByBytes) return level_by_bytes(words, i);
    return first_level(words >> (i * kBits), F32{});
  }
  JQ_INLINE F32 first_level(U32 words, F32) const {
    return kBits <= 2 ? look_up_four(table_, I32(words)) : look_up(table_, I32(words));
  }

 private:
  // AVX2 looks up 32 bytes several times faster than 8 floats. So each byte of the floats has a
  // table, and the compiler shares the work between the four levels that come of one look-up.
  static constexpr bool kByBytes = kLanes == 8 && kBits > 2;

  JQ_INLINE F32 level_by_bytes(U32 words, int i) const {
    if constexpr (kBits == 3) {
      const U32 halves = (words & 0xfff) | (words << 4 & 0xfff0000);
      words = (halves & 0x003f003f) | (halves << 2 & 0x3f003f00);
    }
    const U32 codes = transpose_bytes(words) >> (i % 2 * kBits) & 0x0f0f0f0f;
    U32 bytes[4];
    JQ_UNROLL for (int b = 0; b < 4; ++b) bytes[b] = shuffle_bytes(U32(planes_[b]), codes);
    zip_four(bytes);
    return F32(bytes[i / 2]);
  }

  Table table_;
  U8 planes_[kByBytes ? 4 : 1];
};

template <int kBits>
class MinifloatLevels : public Packing<kBits> {
 public:
  JQ_INLINE explicit MinifloatLevels(const Format& format) : format_(format) {}

  JQ_INLINE F32 origin(F32) const { return F32{}; }
  JQ_INLINE F32 level(U32 words, int i, F32) const {
    return format_.decode(I32(words >> (i * kBits)));
  }

 private:
  Minifloat format_;
};

#ifdef JQ_HAS_FLOAT16
constexpr int even_halves_first(int i) { return i % kLanes * 2 + i / kLanes; }

// Most 8-bit floats are float16 after a shift, and the processor can widen that.
class Float16Levels : public Packing<8> {
 public:
  static bool supports(const Format& format) {
    const bool is_ieee = format.specials == Specials::kIeee;
    return format.exponent_bits + format.mantissa_bits == 7 && -100 < format.bias &&
           (is_ieee ? format.exponent_bits == 5 : format.exponent_bits < 5);
  }

  JQ_INLINE explicit Float16Levels(const Format& format)
      : shift_(5 - format.exponent_bits),
        fields_(int16_t(0x8000 | 0x7f00 >> shift_)),
        factor_(power_of_two(15 - format.bias)) {
    if (format.specials == Specials::kFn) nan_fields_ = nan_ = int16_t(0x7f00 >> shift_);
    if (format.specials == Specials::kFnuz) nan_fields_ = fields_, nan_ = INT16_MIN;
  }

  JQ_INLINE F32 origin(F32) const { return F32{}; }
  JQ_INLINE F32 level(U32 words, int i, F32) const {
    const U16 pairs = shuffle<even_halves_first>(U16(words), U16(words));
    I16 halves = I16(i % 2 ? pairs : pairs << 8) >> shift_ & fields_;
    halves |= (halves & nan_fields_) == nan_;
    return load_f16(reinterpret_cast<const uint8_t*>(&halves) + i / 2 * 2 * kLanes) * factor_;
  }

 private:
  int shift_;
  int16_t fields_, nan_fields_ = 0, nan_ = 1;
  float factor_;
};
#endif

template <int kBits>
class AnyLevels : public Packing<kBits> {
 public:
  JQ_INLINE explicit AnyLevels(const Format& format)
      : coder_(format), type_(format.type), sign_(sign_bits(type_) & Packing<kBits>::kMask) {}

  JQ_INLINE F32 origin(F32 zero_point) const { return zero_point; }
  JQ_INLINE F32 level(U32 words, int i, F32 origin) const {
    return coder_.value_of(type_, I32((Packing<kBits>::field(words, i) ^ sign_) - sign_)) - origin;
  }

 private:
  Coder coder_;
  Type type_;
  uint32_t sign_;
};

// The values of codes i * kLanes and on, one to each lane.
template <class Levels>
JQ_INLINE F32 level_in_order(const Levels& levels, U32 words, int i, F32 origin) {
  const auto code = U32(lane_numbers() + i * kLanes);
  const U32 first =
      U32(permute(F32(words), I32(code / Levels::kRun))) >> (code % Levels::kRun * Levels::kBits);
  if constexpr (std::is_same_v<Levels, TableLevels<Levels::kBits>>)
    return levels.first_level(first, origin);
  return levels.level(first, 0, origin);
}

// The levels that `level_in_order` takes, for the format of the given ones.
template <class Levels>
JQ_INLINE const Levels& in_order(const Levels& levels, const Format&) {
  return levels;
}
template <int kBits>
JQ_INLINE OrderedTrellisLevels<kBits> in_order(const TrellisLevels<kBits>&, const Format& format) {
  return OrderedTrellisLevels<kBits>(format);
}

template <class Body>
JQ_INLINE void with_trellis_levels(const Format& format, Body body) {
  with_one_of<2, 3, 4>(bits_of(format.type), [&](auto bits) { body(TrellisLevels<bits>(format)); });
}

// Whether one of the fast ones supports a type. The scalar build does without, to compile faster.
JQ_INLINE bool has_fast_levels(Type type) {
  const int bits = bits_of(type);
  return kIsVector && bits <= 8 && (bits <= 4 || codec_of(type) != Codec::kCodebook);
}

template <class Body>
JQ_INLINE void with_fast_levels(const Format& format, bool has_zero_point, Body body) {
  if constexpr (kIsVector) {
    if (is_trellis(format.type)) return with_trellis_levels(format, body);
#ifdef JQ_HAS_FLOAT16
    if (Float16Levels::supports(format)) return body(Float16Levels(format));
#endif
    if (bits_of(format.type) == 1) return body(TableLevels<1>(format));
    with_one_of<2, 3, 4, 5, 6, 8>(bits_of(format.type), [&](auto bits) {
      // Only a table that one instruction looks up is faster than converting an integer.
      constexpr bool kConverts = 1 << bits > (kLanes == 16 ? 16 : 4);
      if constexpr (kConverts) {
        if (codec_of(format.type) == Codec::kSigned && !has_zero_point)
          return body(SignedLevels<bits>{});
      }
      if (is_integer(format.type) && (kConverts || has_zero_point)) {
        body(IntegerLevels<bits>(format));
      } else if constexpr (bits <= 4) {
        body(TableLevels<bits>(format));
      } else if constexpr (bits != 5) {
        body(MinifloatLevels<bits>(format));
      }
    });
  }
}

template <class Body>
JQ_INLINE void with_levels(const Format& format, bool has_zero_point, Body body) {
  if (has_fast_levels(format.type)) return with_fast_levels(format, has_zero_point, body);
  const auto any = [&](auto bits) { body(AnyLevels<bits>(format)); };
  if constexpr (!kIsVector) {
    if (is_trellis(format.type)) return with_trellis_levels(format, body);
    with_one_of<1, 2, 3, 4>(bits_of(format.type), any);
  }
  with_one_of<5, 6, 8, 16, 32>(bits_of(format.type), any);
}

// To bytes. Those of `quad(bytes(source), i)` are integer levels, each too large by a bias.

template <int kBits, bool kByTable>
class ByteLevels : public Packing<kBits> {
 public:
  static constexpr int kQuads = Packing<kBits>::kRun / 4;

  JQ_INLINE explicit ByteLevels(const ByteMapping& mapping) : flip_(mapping.flip) {
    for (int i = 0; i < kLanes; ++i) table_[i] = load<uint32_t>(mapping.table + i % 4 * 4);
  }

  // No code lies across two of these bytes.
  JQ_INLINE U32 bytes(const uint8_t* source) const {
    U32 bytes;
    if constexpr (kBits == 1) {
      const auto halves = U16(shuffle_bytes(load_sixteens(source, 8),
                                            U32((lane_numbers() & 3) * 0x02020202 + 0x01010000)));
      bytes = blend_bytes(halves, halves >> 4);
    } else if constexpr (8 % kBits) {
      bytes = load_as_bytes<kQuads * kBits>(source);
      if (kQuads == 1) bytes &= Packing<kBits>::kMask * 0x01010101;
    } else {
      bytes = load<U32>(source);
    }
    return kByTable || kFlipsFields ? bytes : bytes ^ flip_;
  }

  JQ_INLINE U32 quad(U32 bytes, int i) const {
    if constexpr (kQuads == 1) return bytes;
    const U32 shifted = bytes >> (i * kBits);
    const U32 fields =
        (kFlipsFields ? shifted ^ flip_ : shifted) & (Packing<kBits>::kMask * 0x01010101);
    return kByTable ? shuffle_bytes(table_, fields) : fields;
  }

 private:
  // AVX-512 flips and masks in one instruction.
  static constexpr bool kFlipsFields = kLanes == 16 && kQuads > 1 && !kByTable;

  uint32_t flip_;
  U32 table_ = {};
};

// Codes of 5 or 6 bits in runs of eight, whose quads are those of 4-bit codes. A stream of rows
// scales the sum of each run, so this halves that work. It reads up to two vectors.
template <int kWidth>
class LongRunLevels {
 public:
  static constexpr int kBits = kWidth, kRun = 8, kQuads = 2;
  static constexpr int kCodes = kRun * kLanes, kBytes = kCodes * kBits / 8;

  struct Pairs {
    U16 first, second;
  };

  JQ_INLINE explicit LongRunLevels(const ByteMapping& mapping) : flip_(mapping.flip) {}

  JQ_INLINE Pairs bytes(const uint8_t* source) const {
    return {load_pairs<kBits>(source, 4 * kBits), load_pairs<kBits>(source + 2 * kBits, 4 * kBits)};
  }

  JQ_INLINE U32 quad(Pairs pairs, int i) const {
    const auto field = [&](U16 both) JQ_INLINE_LAMBDA {
      return i ? both >> (16 - kBits) : both >> (16 - 2 * kBits) & uint16_t{(1 << kBits) - 1};
    };
    return halves_to_bytes(field(pairs.first), field(pairs.second)) ^ flip_;
  }

 private:
  uint32_t flip_;
};

}  // namespace jaxquant::JQ_BUILD
