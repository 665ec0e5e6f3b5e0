#include "handlers/formats.h"

#include <algorithm>
#include <limits>

#include "handlers/shapes.h"

namespace jaxquant {
namespace {

enum Kind {
  kAbsentKind,
  kBoolKind,
  kIntegerKind,
  kFloatKind,
  kPowerOfTwoKind,
  kCodebookKind,
  kTrellisKind
};

Format integer_format(int bits, bool is_signed, int64_t low, int64_t high) {
  const int64_t lowest = is_signed ? -(int64_t{1} << (bits - 1)) : 0;
  require(lowest <= low && low < high && high < lowest + (int64_t{1} << bits),
          "an integer format's range must fit its width");
  Format format = {};
  format.type = type_of(is_signed ? Codec::kSigned : Codec::kUnsigned, bits);
  format.low = low;
  format.high = high;
  return format;
}

Format float_format(int bits, int64_t exponent_bits, int64_t mantissa_bits, int64_t bias,
                    int64_t specials) {
  require(0 <= specials && specials <= int(Specials::kNone),
          "a float format's specials are unknown");
  const bool is_ieee = Specials(specials) == Specials::kIeee;
  const auto is = [&](int e, int m) {
    return is_ieee && exponent_bits == e && mantissa_bits == m && bias == (1 << (e - 1)) - 1;
  };
  require(1 <= exponent_bits && exponent_bits <= 8 && is_ieee <= mantissa_bits &&
              mantissa_bits < bits - exponent_bits && (bits <= 16 || is(8, 23)),
          "a float format's fields must fit its width");
  require(-126 <= bias && bias <= 127, "a float format must lie within float32's range");
  const Codec codec = is(8, 23)   ? Codec::kFloat32
                      : is(5, 10) ? Codec::kFloat16
                      : is(8, 7)  ? Codec::kBFloat16
                                  : Codec::kMinifloat;
  return {type_of(codec, bits), 0,      0, int(exponent_bits), int(mantissa_bits), int(bias),
          Specials(specials),   nullptr};
}

}  // namespace

Format parse_format(const int64_t* row) {
  Format format = {};
  if (row[0] == kAbsentKind) return format;
  const int64_t width = row[1];
  require((1 <= width && width <= 6) || width == 8 || width == 16 || width == 32,
          "a format's width must be 1 to 6, 8, 16 or 32");
  require(width % 2 == 0 || row[0] != kFloatKind, "a float format's width must be even");
  const int bits = int(width);
  if (row[0] == kIntegerKind && bits > 1) return integer_format(bits, row[2], row[3], row[4]);
  if (row[0] == kFloatKind) return float_format(bits, row[2], row[3], row[4], row[5]);
  if (row[0] == kBoolKind && bits == 8) format.type = kBool;
  if (row[0] == kPowerOfTwoKind && bits == 8) format.type = kE8M0;
  if (row[0] == kCodebookKind && bits <= 8) format.type = type_of(Codec::kCodebook, bits);
  if (row[0] == kTrellisKind && 2 <= bits && bits <= 4)
    format.type = type_of(Codec::kTrellis, bits);
  require(bits_of(format.type) != 0, "a format's kind is unknown, or has no such width");
  return format;
}

void fill_codebook(xla::ffi::Span<const float> entries, xla::ffi::Span<const float> edges,
                   CodebookTables& tables) {
  require(2 <= entries.size() && entries.size() <= kMaxCodebookSize &&
              edges.size() == entries.size() + 1,
          "a codebook must have 2 to 256 entries, and one edge more");
  using Limits = std::numeric_limits<float>;
  std::fill(std::copy(entries.begin(), entries.end(), tables.entries), std::end(tables.entries),
            Limits::quiet_NaN());
  std::fill(std::copy(edges.begin() + 1, edges.end() - 1, tables.upper_edges),
            std::end(tables.upper_edges), Limits::infinity());
  tables.floor = edges.front();
  tables.ceiling = edges.back();
}

void fill_trellis(xla::ffi::Span<const int8_t> table, int bits, CodebookTables& tables) {
  require(
      table.size() == size_t{1} << bits && std::count(table.begin(), table.end(), INT8_MIN) == 0,
      "a trellis must have a level for each code, from -127 to 127");
  tables = {};
  std::copy(table.begin(), table.end(), tables.entries);
}

int element_bits(xla::ffi::DataType dtype) {
  using xla::ffi::DataType;
  // A newer XLA has types that these headers know no width for.
  if (dtype > DataType::F8E8M0FNU || dtype == DataType::S1 || dtype == DataType::U1) return 0;
  if (dtype == DataType::S2 || dtype == DataType::U2) return 2;
  if (dtype == DataType::S4 || dtype == DataType::U4 || dtype == DataType::F4E2M1FN) return 4;
  return int(8 * xla::ffi::ByteWidth(dtype));
}

}  // namespace jaxquant
