// A stream of any format as float32 values, and float32 values as a stream of floats.
#pragma once

#include "kernels/formats/minifloat.h"
#include "kernels/formats/storage.h"
#include "kernels/loops.h"

namespace jaxquant::JQ_BUILD {

JQ_INLINE F32 canonical(F32 v) { return v == v ? v : F32(splat(kNanBits)); }

// All 4-bit types have a table, but only on the widest vectors does it beat converting integers.
constexpr bool is_looked_up(Type type) {
  return bits_of(type) == 4 && (kLanes == 16 || !is_integer(type));
}

// Copy one into a local before a loop. Stores to the stream cannot alias it there.
class Coder {
 public:
  JQ_INLINE explicit Coder(const Format& format)
      : minifloat_(format.exponent_bits ? Minifloat(format) : Minifloat()),
        codebook_(format.codebook) {
    if (bits_of(format.type) > 4 || codec_of(format.type) == Codec::kAbsent) return;
    float entries[16];
    for (int i = 0; i < 16; i += kLanes) {
      I32 codes = lane_numbers() + i;
      if (format.type == kS4) codes = (codes ^ 8) - 8;
      store(entries + i,
            codebook_ ? load<F32>(codebook_->entries + i) : decode(format.type, codes));
    }
    table_ = load<Table>(entries);
  }

  const Minifloat& minifloat() const { return minifloat_; }
  // The value of each code, for types of up to 4 bits.
  const Table& table() const { return table_; }

  // 32-bit integers round to nearest even. Every other value is exact.
  JQ_INLINE F32 value_of(Type type, I32 codes) const {
    return bits_of(type) <= 4 && !is_integer(type) ? look_up(table_, codes) : decode(type, codes);
  }

  JQ_INLINE F32 read(Type type, const uint8_t* stream, int64_t i) const {
#ifdef JQ_HAS_FLOAT16
    if (type == kF16) return load_f16(stream + 2 * i);
#endif
    if (is_looked_up(type)) return look_up(table_, I32(load_fields<4>(stream + (i >> 1))));
    return value_of(type, load_codes(type, stream, i));
  }

  // For float types: to nearest even, with IEEE overflow, and always the same NaN.
  JQ_INLINE void write(Type type, uint8_t* stream, int64_t i, F32 v) const {
    write_canonical(type, stream, i, canonical(v));
  }

  // The same, for values among which any NaN is `canonical` already.
  JQ_INLINE void write_canonical(Type type, uint8_t* stream, int64_t i, F32 v) const {
    if (type == kF32) return store(stream + 4 * i, v);
    if (type == kBF16) {
      const auto bits = U32(v);
      return store_16(stream + 2 * i, I32((bits + 0x7fff + (bits >> 16 & 1)) >> 16));
    }
#ifdef JQ_HAS_FLOAT16
    if (type == kF16) return store_f16(stream + 2 * i, v);
#endif
    store_codes(type, stream, i,
                minifloat_.encode(v, Rounding::kNearestEven, Overflow::kNonfinite, U32{}));
  }

 private:
  JQ_INLINE F32 decode(Type type, I32 codes) const {
    switch (codec_of(type)) {
      case Codec::kBool:
        return to_float(min(codes, splat(1)));
      case Codec::kSigned:
      case Codec::kUnsigned:
        if (type != kU32) return to_float(codes);
        return to_float(I32(U32(codes) >> 16)) * 0x1p16f + to_float(codes & 0xffff);
      case Codec::kFloat32:
        return F32(codes);
      case Codec::kBFloat16:
        return F32(U32(codes) << 16);
      case Codec::kPowerOfTwo:
        // Code 0 is a subnormal and 255 is NaN. Both have the top mantissa bit.
        return F32(((codes + 1) & 0xfe) == 0 ? codes << 23 | 1 << 22 : codes << 23);
      case Codec::kCodebook:
        return gather(codebook_->entries, codes);
      default:
        return minifloat_.decode(codes);
    }
  }

  Minifloat minifloat_;
  const CodebookTables* codebook_;
  Table table_ = {};
};

}  // namespace jaxquant::JQ_BUILD
