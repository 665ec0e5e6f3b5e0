// What the handlers ask of the kernels. Every build includes this, so it holds plain data, and
// only functions with internal linkage.
#pragma once

#include <cstdint>

namespace jaxquant {

enum class Codec {
  kAbsent,
  kBool,
  kSigned,
  kUnsigned,
  kFloat32,
  kFloat16,
  kBFloat16,
  kMinifloat,
  kPowerOfTwo,
  kCodebook,
  kTrellis
};

// A codec and its storage width in one number, so that a loop can be compiled for it.
enum class Type : int {};
static constexpr Type type_of(Codec codec, int bits) { return Type(int(codec) * 64 + bits); }
static constexpr Codec codec_of(Type type) { return Codec(int(type) / 64); }
static constexpr int bits_of(Type type) { return int(type) % 64; }
static constexpr bool is_integer(Type type) {
  return codec_of(type) == Codec::kSigned || codec_of(type) == Codec::kUnsigned;
}
static constexpr bool is_trellis(Type type) { return codec_of(type) == Codec::kTrellis; }

// So many trellis codes make a word, which can only be decoded whole.
constexpr int kTrellisWord = 32;

constexpr Type kBool = type_of(Codec::kBool, 8);
constexpr Type kS4 = type_of(Codec::kSigned, 4), kU4 = type_of(Codec::kUnsigned, 4);
constexpr Type kS5 = type_of(Codec::kSigned, 5);
constexpr Type kS8 = type_of(Codec::kSigned, 8), kU8 = type_of(Codec::kUnsigned, 8);
constexpr Type kS16 = type_of(Codec::kSigned, 16), kU16 = type_of(Codec::kUnsigned, 16);
constexpr Type kS32 = type_of(Codec::kSigned, 32), kU32 = type_of(Codec::kUnsigned, 32);
constexpr Type kF32 = type_of(Codec::kFloat32, 32);
constexpr Type kF16 = type_of(Codec::kFloat16, 16), kBF16 = type_of(Codec::kBFloat16, 16);
constexpr Type kF4 = type_of(Codec::kMinifloat, 4), kF6 = type_of(Codec::kMinifloat, 6);
constexpr Type kF8 = type_of(Codec::kMinifloat, 8), kE8M0 = type_of(Codec::kPowerOfTwo, 8);
constexpr Type kCodebook1 = type_of(Codec::kCodebook, 1), kCodebook4 = type_of(Codec::kCodebook, 4);

enum class Specials { kIeee, kFn, kFnuz, kNone };

constexpr int kMaxCodebookSize = 256;
struct CodebookTables {
  float entries[kMaxCodebookSize];      // NaN after the last.
  float upper_edges[kMaxCodebookSize];  // Of each entry's cell. +inf from the last entry on.
  float floor, ceiling;                 // floor < v <= ceiling is in range.
};

struct Format {
  Type type;
  int64_t low, high;
  int exponent_bits, mantissa_bits, bias;
  Specials specials;
  const CodebookTables* codebook;  // A trellis has only the entries.
};

// Elements as a little-endian bit stream. Rows that end within a byte are padded, and only then is
// `ragged_row` their length instead of 0.
struct Stream {
  uint8_t* data;  // Null for an absent operand.
  Format format;
  int64_t size;
  int64_t ragged_row;
};

// `index` must fall on a byte.
static inline uint8_t* address_of(const Stream& stream, int64_t index) {
  const int bits = bits_of(stream.format.type);
  const int64_t row = stream.ragged_row;
  if (row == 0) return stream.data + index * bits / 8;
  return stream.data + index / row * ((row * bits + 7) / 8) + index % row * bits / 8;
}

// Which group each element belongs to. There is at least one axis, and no two could be merged.
constexpr int kMaxAxes = 32;
struct Grouping {
  int rank;
  struct Axis {
    int64_t length, block;
  } axes[kMaxAxes];
};

struct Parameter {
  Stream values;
  Grouping grouping;
};

struct Affine {
  Parameter scale, zero_point, tensor_scale;
};

// Either a word for each element, or Threefry keys that each serve `period` elements.
struct RandomSource {
  const uint32_t* words;
  int64_t period;  // 0 if the words are the bits themselves.
};

struct Range {
  int64_t begin, end;
};
static constexpr int64_t length_of(Range range) { return range.end - range.begin; }

// For numbers that are not negative. Many processors divide 32 bits several times faster than 64.
static inline int64_t quotient(int64_t a, int64_t b) {
  return (a | b) >> 32 ? a / b : uint32_t(a) / uint32_t(b);
}

enum class Rounding { kNearestEven, kNearestAway, kTowardZero, kFloor, kCeil, kToOdd, kStochastic };
enum class Overflow { kSaturate, kWrap, kNonfinite };

struct CastJob {
  Stream input, output;
  Rounding rounding;
  Overflow overflow;
  RandomSource random;
};

enum class Formula { kDivide, kReciprocal, kFused, kMinMax };
// The last two are derivatives of kValues, by the input and by the scale, times `tangent`.
enum class Output { kCodes, kValues, kLevels, kInside, kInputTangent, kScaleTangent };

struct QuantizeJob {
  Stream input, output;
  Format codes;
  Affine affine;
  Formula formula;
  Rounding rounding;
  Output kind;
  RandomSource random;
  Stream tangent;  // In float32, one for each element.
};

struct DequantizeJob {
  Stream codes, output;
  Affine affine;
  Parameter bias;
  bool fused;
};

enum class Rule { kExtremes, kSymmetric, kAsymmetric };

struct CalibrateJob {
  Stream input;
  Grouping grouping;
  Rule rule;
  Stream scale, zero_point;  // Under kExtremes, the minimum and the maximum.
  Format codes;
  float largest;
  bool round_up;           // For power-of-two scales.
  bool marks_nonfinite;    // Whether a group with NaN or inf gets the scale NaN.
  Parameter tensor_scale;  // Over the groups, not the elements.
};

// The running extremes of the groups from `first` on, as integers that sort like the floats. Both
// arrays have kSlack entries to spare.
struct Extremes {
  int32_t *low, *high;
  int64_t first;
};
constexpr int kSlack = 16;
constexpr int32_t kNoLow = 0x7f800000, kNoHigh = ~kNoLow;  // +inf and -inf.

enum class FixedPointRounding { kDouble, kSingleUp, kSingleAway };

struct RequantizeJob {
  Stream input, output;
  Parameter multiplier, shift, zero_point, bias;  // Typed as float32, to move their bits unchanged.
  FixedPointRounding rounding;
};

struct Kernels {
  void (*cast)(const CastJob&, Range);
  void (*quantize)(const QuantizeJob&, Range);
  void (*dequantize)(const DequantizeJob&, Range);
  void (*find_extremes)(const CalibrateJob&, Range elements, Extremes);
  void (*choose_parameters)(const CalibrateJob&, Range groups, Extremes);
  void (*requantize)(const RequantizeJob&, Range);
};

}  // namespace jaxquant
