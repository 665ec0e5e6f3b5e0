#include "kernels/attention/tile.h"

namespace jaxquant::JQ_BUILD {
namespace {

constexpr int64_t kCacheLine = 64;

int64_t greatest_common_divisor(int64_t a, int64_t b) {
  return b ? greatest_common_divisor(b, a % b) : a;
}

// Types whose codes are looked up differ only in their tables, so one loop serves them all.
constexpr Type loop_for(Type type) { return is_looked_up(type) ? kF4 : type; }

template <class Body>
JQ_INLINE void with_width(int bits, Body body) {
  bits == 32 ? body(uint32_t{}) : bits == 16 ? body(uint16_t{}) : body(uint8_t{});
}

// Lines that a product decodes as it reads them. Each 2^`run_shift` codes of a line share a scale.
template <Type kType>
struct CodedLines {
  static constexpr int kBits = bits_of(kType);

  Coder coder;
  const uint8_t* codes;
  int64_t stride, ahead;
  const float* scales;
  int64_t scale_stride, run_shift;

  JQ_INLINE F32 at(int64_t line, int64_t column) const {
    const F32 level = coder.read(kType, codes + line * stride, column);
    return kBits > 8 ? level : level * scales[line * scale_stride + (column >> run_shift)];
  }
  JQ_INLINE void prefetch_ahead(int64_t line, int64_t column) const {
    if ((column & (8 * kCacheLine / kBits - 1)) == 0)
      prefetch(codes + line * stride, ahead + (column * kBits >> 3));
  }
};

}  // namespace

TileReader::TileReader(const Cache& cache, float* scratch)
    : cache_(cache),
      code_coder_(cache.codes.format),
      scale_coder_(cache.scale.format),
      zero_coder_(cache.zero_point.format),
      decoded_(scratch),
      scales_(scratch + tile_floats(cache)),
      zero_points_(scratch + 2 * tile_floats(cache)),
      padded_codes_(reinterpret_cast<uint8_t*>(scratch + 3 * tile_floats(cache))) {}

void TileReader::open(Head head, Range positions, bool looks_ahead) {
  const int bits = bits_of(cache_.codes.format.type);
  const Range depth = {0, cache_.depth};
  lines_ = cache_.is_transposed ? depth : positions;
  columns_ = cache_.is_transposed ? positions : depth;
  const int64_t column_bits = cache_.column_bytes ? 8 * cache_.column_bytes : bits;
  codes_ = head.codes + lines_.begin * cache_.line_bytes + columns_.begin * column_bits / 8;
  ahead_ = looks_ahead * kTilePositions *
           (cache_.is_transposed ? column_bits : 8 * cache_.line_bytes) / 8;
  if (!cache_.scale.data) return;

  // A vector of codes shares its parameters, or else each code has its own.
  run_ = cache_.along_line.stride ? greatest_common_divisor(cache_.along_line.block, columns_.begin)
                                  : padded(columns());
  if (run_ % kLanes) run_ = 1;
  entries_ = quotient(columns() + run_ - 1, run_);
  gather(cache_.scale, scale_coder_, head.parameters, scales_);
  if (cache_.zero_point.data) gather(cache_.zero_point, zero_coder_, head.parameters, zero_points_);
}

void TileReader::gather(const Stream& parameter, const Coder& coder, int64_t offset,
                        float* values) {
  const Cache::Step across = cache_.across_lines, along = cache_.along_line;
  const int64_t first = quotient(lines_.begin, across.block), entries = entries_;
  const int64_t rows = quotient(lines_.end - 1, across.block) + 1 - first, count = rows * entries;
  const Type type = parameter.format.type;
  // They are packed side by side first, so that whole vectors of them can be decoded.
  with_width(bits_of(type), [&](auto word) {
    using Word = decltype(word);
    const Word* corner = reinterpret_cast<const Word*>(parameter.data) + offset;
    Word* const packed = reinterpret_cast<Word*>(padded_codes_);
    for (int64_t j = 0; j < entries; ++j) {
      const int64_t column = quotient(columns_.begin + j * run_, along.block);
      const Word* source = corner + first * across.stride + column * along.stride;
      for (int64_t i = 0; i < rows; ++i) packed[i * entries + j] = source[i * across.stride];
    }
  });
  for (int64_t i = 0; i < count; i += kLanes) store(values + i, coder.read(type, padded_codes_, i));
}

template <class CodeType>
JQ_INLINE void TileReader::decode_lines(CodeType type, const uint8_t* source, int64_t stride) {
  const Coder coder = code_coder_;
  const int64_t width = padded(columns()), end = columns();
  const int64_t block = cache_.across_lines.block, run = run_, entries = entries_;
  const int64_t bytes = ceil_div(end * bits_of(type), 8);
  float* target = decoded_;
  const auto for_each_line = [&](auto decode_line) JQ_INLINE_LAMBDA {
    int64_t entry = 0, left_in_block = block - lines_.begin % block;
    for (int64_t i = 0, count = lines(); i < count; ++i, source += stride, target += width) {
      for (int64_t j = 0; j < bytes; j += kCacheLine) prefetch(source, ahead_ + j);
      decode_line(entry);
      if (--left_in_block == 0) left_in_block = block, entry += entries;
    }
  };
  if (!cache_.scale.data) {
    return for_each_line([&](int64_t) JQ_INLINE_LAMBDA {
      for (int64_t j = 0; j < end; j += kLanes) store(target + j, coder.read(type, source, j));
    });
  }
  const float *const scales = scales_, *const zero_points = zero_points_;
  const bool has_zero_point = cache_.zero_point.data, has_offset = cache_.has_offset;
  for_each_line([&](int64_t entry) JQ_INLINE_LAMBDA {
    const auto spread = [&](const float* values, int64_t j) JQ_INLINE_LAMBDA {
      return run > 1 ? splat(values[entry]) : load<F32>(values + entry + j);
    };
    for (int64_t j = 0, stop = run; j < end; j += kLanes) {
      if (run > 1 && j == stop) stop += run, ++entry;
      const F32 level = coder.read(type, source, j), scale = spread(scales, j);
      const F32 zero_point = has_zero_point ? spread(zero_points, j) : F32{};
      store(target + j, has_offset ? level * scale + zero_point : (level - zero_point) * scale);
    }
  });
}

Rows TileReader::decode() {
  const Type type = cache_.codes.format.type;
  const uint8_t* source = codes_;
  int64_t stride = cache_.line_bytes;
  if (!has_whole_vectors()) {
    const int64_t bytes = ceil_div(columns() * bits_of(type), 8);
    for (int64_t i = 0; i < lines(); ++i, source += stride) {
      uint8_t* const line = padded_codes_ + i * bytes;
      if (!cache_.column_bytes) {
        std::memcpy(line, source, bytes);
        continue;
      }
      with_width(bits_of(type), [&](auto word) {
        for (int64_t j = 0; j < columns(); ++j)
          store(line + j * sizeof word, load<decltype(word)>(source + j * cache_.column_bytes));
      });
    }
    source = padded_codes_, stride = bytes;
  }
  const auto decode_as = [&](auto known) JQ_INLINE_LAMBDA {
    decode_lines(known, source, stride);
    return true;
  };
  if (!if_hot<kF32, kBF16, kF16, kS8, kU8, kF8, loop_for(kS4), loop_for(kU4)>(loop_for(type),
                                                                              decode_as))
    decode_as(type);

  const Rows rows = {decoded_, padded(columns())};
  if (const int64_t rest = columns() % kLanes) {
    for (int64_t i = 0; i < lines(); ++i) {
      float* const last = rows[i] + columns() - rest;
      store(last, first_lanes(load<F32>(last), rest));
    }
  }
  return rows;
}

void TileReader::multiply_few(Rows left, int64_t rows, bool over_lines, Rows result,
                              bool accumulates, const Rows* decoded) {
  const auto multiply_by = [&](const auto& right) {
    if (over_lines) {
      multiply<kFewRows>({left.data, left.stride, 1}, right,
                         {rows, lines(), columns(), result, accumulates});
    } else {
      multiply_transposed(left, right, {rows, columns(), lines(), result, accumulates});
    }
    return true;
  };
  const auto in_registers = [&](auto type) {
    const int64_t scale_stride = cache_.across_lines.stride ? entries_ : 0;
    const int run_shift = entries_ > 1 ? __builtin_ctzll(run_) : 62;
    return multiply_by(CodedLines<type>{code_coder_, codes_, cache_.line_bytes, ahead_, scales_,
                                        scale_stride, run_shift});
  };
  const Type type = cache_.codes.format.type;
  if (!decoded && has_whole_vectors() && !cache_.zero_point.data) {
    if (!cache_.scale.data && if_hot<kF32, kBF16, kF16>(type, in_registers)) return;
    const bool has_plain_scales = run_ > 1 && (entries_ == 1 || (run_ & (run_ - 1)) == 0) &&
                                  (cache_.across_lines.block == 1 || !cache_.across_lines.stride);
    if (has_plain_scales && if_hot<kS8, kF8, kF4, loop_for(kS4)>(loop_for(type), in_registers))
      return;
  }
  multiply_by(decoded ? *decoded : decode());
}

}  // namespace jaxquant::JQ_BUILD
