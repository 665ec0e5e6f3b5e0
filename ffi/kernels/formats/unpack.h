// How the products turn stored codes into lanes. One load gives each lane a *run* of consecutive
// codes. They are then taken out all lanes at a time, so that no code has to change lanes:
//
//   4-bit codes   | lane 0            | lane 1                  |
//   words         | 0 1 2 3 4 5 6 7   | 8 9 10 11 12 13 14 15   |
//   level(w, 0)   | 0                 | 8                       |  as a float
//   quad(b, 0)    | 0 2 4 6           | 8 10 12 14              |  as four bytes
//   quad(b, 1)    | 1 3 5 7           | 9 11 13 15              |
//
// It is the inputs that are put in this order, once, and not the weights.
#pragma once

#include "kernels/formats/codec.h"

namespace jaxquant::JQ_BUILD {

constexpr int run_of(int bits) { return 32 % bits ? 4 : 32 / bits; }

template <int kWidth>
struct Packing {
  static constexpr int kBits = kWidth, kRun = run_of(kBits);
  static constexpr int kCodes = kRun * kLanes, kBytes = kCodes * kBits / 8;  // In a load.
  static constexpr uint32_t kMask = ~0u >> (32 - kBits);

  static Range bytes_of(Range codes) {
    return {codes.begin * kBits / 8, ceil_div(codes.end * kBits, 8)};
  }

  // It reads a whole vector, even where that is more than kBytes.
  static JQ_INLINE U32 words(const uint8_t* source) {
    const U32 stream = load<U32>(source);
    if constexpr (kBits != 6) return stream;
    // Twelve bytes to each four lanes, and then three to each lane.
    const I32 lane = lane_numbers();
    const auto twelves = U32(permute(F32(stream), (lane >> 2) * 3 + (lane & 3)));
    return shuffle_bytes(twelves, U32((lane & 3) * 0x03030303 + 0x03020100));
  }

  static JQ_INLINE U32 field(U32 words, int i) { return words >> (i * kBits) & kMask; }
};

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
    return kBits == 2 ? look_up_four(table_, I32(words)) : look_up(table_, I32(words));
  }

 private:
  // AVX2 looks up 32 bytes several times faster than 8 floats. So each byte of the floats has a
  // table, and the compiler shares the work between the four levels that come of one look-up.
  static constexpr bool kByBytes = kLanes == 8 && kBits == 4;

  JQ_INLINE F32 level_by_bytes(U32 words, int i) const {
    const auto transposed = U32((lane_numbers() & 3) * 0x01010101 + 0x0c080400);
    const U32 codes = shuffle_bytes(words, transposed) >> (i % 2 * 4) & 0x0f0f0f0f;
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
  static bool serves(const Format& format) {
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
  if constexpr (std::is_same_v<Levels, TableLevels<4>>) return levels.first_level(first, origin);
  return levels.level(first, 0, origin);
}

// Whether one of the quick ones serves a type. The scalar build does without, to compile faster.
JQ_INLINE bool has_quick_levels(Type type) {
  const int bits = bits_of(type);
  return kIsVector && bits <= 8 && (bits <= 4 || codec_of(type) != Codec::kCodebook);
}

template <class Body>
JQ_INLINE void with_quick_levels(const Format& format, bool has_zero_point, Body body) {
  if constexpr (kIsVector) {
#ifdef JQ_HAS_FLOAT16
    if (Float16Levels::serves(format)) return body(Float16Levels(format));
#endif
    with_one_of<2, 4, 6, 8>(bits_of(format.type), [&](auto bits) {
      // Only a table that fits in one register is faster than converting an integer.
      constexpr bool kConverts = 1 << bits > kLanes;
      if constexpr (kConverts) {
        if (codec_of(format.type) == Codec::kSigned && !has_zero_point)
          return body(SignedLevels<bits>{});
      }
      if (is_integer(format.type) && (kConverts || has_zero_point)) {
        body(IntegerLevels<bits>(format));
      } else if constexpr (bits <= 4) {
        body(TableLevels<bits>(format));
      } else {
        body(MinifloatLevels<bits>(format));
      }
    });
  }
}

template <class Body>
JQ_INLINE void with_levels(const Format& format, bool has_zero_point, Body body) {
  if (has_quick_levels(format.type)) return with_quick_levels(format, has_zero_point, body);
  const auto any = [&](auto bits) { body(AnyLevels<bits>(format)); };
  if constexpr (!kIsVector) with_one_of<2, 4>(bits_of(format.type), any);
  with_one_of<6, 8, 16, 32>(bits_of(format.type), any);
}

// To bytes. Those of `quad(bytes(source), i)` are integer levels, each too large by a bias.

struct ByteMapping {
  int32_t bias;
  uint32_t flip;
  uint8_t table[16];
};

// The low half of each lane from one vector, and the high half from another.
constexpr int low_then_high(int i) { return i + i % 2 * 2 * kLanes; }

template <int kBits, bool kByTable>
class ByteLevels : public Packing<kBits> {
 public:
  static constexpr int kQuads = Packing<kBits>::kRun / 4;

  JQ_INLINE explicit ByteLevels(const ByteMapping& mapping) : flip_(mapping.flip) {
    for (int i = 0; i < kLanes; ++i) table_[i] = load<uint32_t>(mapping.table + i % 4 * 4);
  }

  // No code lies across two of these bytes.
  JQ_INLINE U32 bytes(const uint8_t* source) const {
    const U32 words =
        kByTable ? Packing<kBits>::words(source) : Packing<kBits>::words(source) ^ flip_;
    if constexpr (kBits != 6) return words;
    const auto halves = U32(shuffle<low_then_high>(U16(words), U16(words << 4)));
    return (halves & 0x003f003f) | (halves << 2 & 0x3f003f00);
  }

  JQ_INLINE U32 quad(U32 bytes, int i) const {
    if constexpr (kQuads == 1) return bytes;
    const U32 fields = bytes >> (i * kBits) & (Packing<kBits>::kMask * 0x01010101);
    return kByTable ? shuffle_bytes(table_, fields) : fields;
  }

 private:
  uint32_t flip_;
  U32 table_ = {};
};

}  // namespace jaxquant::JQ_BUILD
