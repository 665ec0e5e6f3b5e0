#include "kernels/products/parameters.h"

namespace jaxquant::JQ_BUILD {
namespace {

bool is_constant(const IndexMap& map) { return map.rank == 1 && map.axes[0].stride == 0; }

// Whether the offset grows by `stride` after each `block` indices, all the way.
bool has_stride(const IndexMap& map, int64_t block, int64_t stride) {
  return map.rank == 1 && map.axes[0].block == block && map.axes[0].stride == stride;
}

bool has_two_levels(const WeightParameter& parameter) {
  return codec_of(parameter.factor_format.type) != Codec::kAbsent;
}

// Both kinds of values `read` some neighbours in whole vectors, and fetch those that lie `ahead`.

template <class Stored>
struct PlainValues {
  const Padded& values;
  Coder coder;
  Stored type;

  JQ_INLINE void read(int64_t first, int64_t count, int64_t ahead, float* floats) const {
    const int64_t width = bits_of(type) / 8, distance = max(ahead * width, kStreamAhead);
    for (int64_t i = 0; i < count; i += kLanes) {
      const int64_t byte = (first + i) * width;
      prefetch(values.data, byte + distance);
      store(floats + i, coder.read(type, readable_at(values, byte), 0));
    }
  }
};

class TwoLevelValues {
 public:
  JQ_INLINE TwoLevelValues(const WeightParameter& parameter, const Coder& coder, float* buffer)
      : parameter_(parameter),
        coder_(coder),
        factors_(buffer),
        bits_(bits_of(parameter.format.type)),
        shift_(parameter.run_shift) {
    const auto first_bit = U32(lane_numbers() * bits_);
    two_bytes_ = (first_bit / 8 * 0x01010101 + 0x01000100) & 0x0f0f0f0f;
    to_top_ = uint32_t(32 - bits_) - first_bit % 8;
    down_ = splat(32 - bits_);
    mask_ = splat(codec_of(parameter.format.type) == Codec::kSigned ? -1 : (1 << bits_) - 1);
  }

  JQ_INLINE void read(int64_t first, int64_t count, int64_t ahead, float* floats) const {
    const int64_t length = parameter_.row_length, last = first + count - 1;
    const int64_t row_bytes = ceil_div(length * bits_, 8), row_runs = ((length - 1) >> shift_) + 1;
    const int64_t top = first < length ? 0 : quotient(first, length);
    const int64_t bottom = last < length ? 0 : quotient(last, length);
    // The first vector begins on a byte, and may hold some values too many.
    const int64_t extra = (first - top * length) % kLanes;
    Range columns = {first - top * length - extra, last + 1 - bottom * length};

    const int64_t begin = top * row_bytes + columns.begin * bits_ / 8;
    const int64_t distance = max(ahead * bits_ / 8, kStreamAhead);
    for (int64_t byte = 0; byte < count * bits_ / 8 + 64; byte += 64)
      prefetch(parameter_.values.data, begin + byte + distance);

    const int64_t height = parameter_.column_length;
    const int64_t first_run = top * row_runs + (columns.begin >> shift_);
    if (!height) {
      const int64_t last_run = bottom * row_runs + ((columns.end - 1) >> shift_);
      read_factors(first_run, last_run + 1 - first_run, ahead >> shift_);
    }
    float* target = floats;
    for (int64_t row = top; row <= bottom; ++row, columns.begin = 0) {
      const Range part = {columns.begin, row < bottom ? length : columns.end};
      if (height) {
        const int64_t matrix = quotient(row, height);
        const int64_t run =
            matrix * (((height - 1) >> shift_) + 1) + ((row - matrix * height) >> shift_);
        read_factors(run * length + part.begin, length_of(part), length);
        scale(row * row_bytes, part, target,
              [&](int64_t i) JQ_INLINE_LAMBDA { return load<F32>(factors_ + (i - part.begin)); });
      } else {
        const int64_t run = row * row_runs - first_run;
        scale(row * row_bytes, part, target, [&](int64_t i) JQ_INLINE_LAMBDA {
          return broadcast(factors_ + (run + (i >> shift_)));
        });
      }
      target += length_of(part);
    }
    if (extra) std::memmove(floats, floats + extra, count * sizeof(float));
  }

 private:
  JQ_INLINE void read_factors(int64_t first, int64_t count, int64_t ahead) const {
    const auto as = [&](auto type) JQ_INLINE_LAMBDA {
      PlainValues<decltype(type)>{parameter_.factors, coder_, type}.read(first, count, ahead,
                                                                         factors_);
      return true;
    };
    if (!if_hot<kF16>(parameter_.factor_format.type, as)) as(parameter_.factor_format.type);
  }

  template <class Factors>
  JQ_INLINE void scale(int64_t row_start, Range columns, float* floats, Factors factors_at) const {
    const Padded& codes = parameter_.values;
    const int64_t step = kLanes * bits_ / 8, start = row_start + columns.begin * bits_ / 8;
    const auto loop = [&](auto address_of) JQ_INLINE_LAMBDA {
      for (int64_t i = columns.begin, byte = start; i < columns.end; i += kLanes, byte += step)
        store(floats + (i - columns.begin), codes_at(address_of(byte)) * factors_at(i));
    };
    if (start + length_of(columns) >= codes.tail_begin)
      return loop([&](int64_t byte) JQ_INLINE_LAMBDA { return readable_at(codes, byte); });
    loop([data = codes.data](int64_t byte) JQ_INLINE_LAMBDA { return data + byte; });
  }

  JQ_INLINE F32 codes_at(const uint8_t* source) const {
    const U32 fields = shuffle_bytes(load_repeated(source), two_bytes_);
    return to_float(I32(fields << to_top_) >> down_ & mask_);
  }

  JQ_INLINE F32 broadcast(const float* factors) const {
    if (kLanes <= 8) return splat(*factors);
    return permute(load<F32>(factors), lane_numbers() >> min(shift_, 4));
  }

  const WeightParameter& parameter_;
  const Coder& coder_;
  float* factors_;
  int bits_, shift_;
  U32 two_bytes_, to_top_;
  I32 down_, mask_;
};

// Whole vectors are written from left to right, each covering what the last one overshot.
template <class Values, class Window>
JQ_NOINLINE bool decode(const WeightParameter& parameter, const Values& shared, int64_t origin,
                        Window window, int64_t column_block, float* floats) {
  const Values values = shared;
  int64_t rows = window.rows, count = length_of(window.blocks);
  const bool is_dense = has_stride(parameter.columns, column_block, 1);
  const bool is_flat = is_constant(parameter.columns);
  const bool rows_join = (is_dense || count == 1) && has_stride(parameter.rows, window.step, count);
  if (rows_join || (is_flat && is_constant(parameter.rows))) count *= rows, rows = 1;
  // The next window usually lies as far on as this one is long.
  const int64_t ahead = rows * parameter.rows.axes[0].stride;
  const int64_t column = is_dense
                             ? window.blocks.begin
                             : offset_of(parameter.columns, window.blocks.begin * column_block);

  for (int64_t row = 0; row < rows; ++row, floats += count) {
    const int64_t start = origin + offset_of(parameter.rows, window.first_row + row * window.step);
    if (is_dense || rows_join || count == 1) {
      values.read(start + column, count, ahead, floats);
      continue;
    }
    for (int64_t i = 0; i < (is_flat ? 1 : count); ++i) {
      const int64_t index = (window.blocks.begin + i) * column_block;
      values.read(start + offset_of(parameter.columns, index), 1, 0, floats + i);
    }
    const F32 first = splat(floats[0]);
    for (int64_t i = 0; is_flat && i < count; i += kLanes) store(floats + i, first);
  }
  return true;
}

// From a value for each block of each output, to a line of outputs for each block.
void transpose_grid(const float* grid, int64_t blocks, int64_t outputs, float* lines,
                    int64_t stride) {
  for (int64_t n = 0; n < outputs; n += kLanes) {
    for (int64_t first = 0; first < blocks; first += kLanes) {
      F32 vectors[kLanes];
      JQ_UNROLL for (int i = 0; i < kLanes; ++i) vectors[i] =
          load<F32>(grid + (n + i) * blocks + first);
      transpose(vectors);
      JQ_UNROLL for (int i = 0; i < kLanes; ++i) {
        if (first + i < blocks) store(lines + (first + i) * stride + n, vectors[i]);
      }
    }
  }
}

// From a value for each block of outputs, to one for each output.
void repeat(const float* grid, int64_t rows, int64_t block, Range outputs, float* lines,
            int64_t stride) {
  const int64_t count = length_of(outputs), first_end = block - outputs.begin % block;
  for (int64_t row = 0; row < rows; ++row, lines += stride) {
    for (int64_t begin = 0, end = first_end; begin < count; begin = end, end += block) {
      const F32 value = splat(*grid++);
      for (int64_t n = begin; n < min(end, count); n += kLanes) store(lines + n, value);
    }
  }
}

}  // namespace

Parameters::Reader::Reader(const WeightParameter& parameter, int64_t matrix)
    : parameter(parameter),
      coder(has_two_levels(parameter) ? parameter.factor_format : parameter.format),
      origin(offset_of(parameter.matrices, matrix)) {}

Parameters::Parameters(const Weights& weights, int64_t matrix, Scratch& scratch)
    : weights_(weights),
      scale_(weights.scale, matrix),
      zero_point_(weights.zero_point, matrix),
      offset_(weights.offset, matrix),
      tensor_scale_(weights.tensor_scale, matrix),
      scratch_(scratch) {}

float* Parameters::read(const Reader& reader, const Window& window, float* floats) const {
  const WeightParameter& parameter = reader.parameter;
  if (!is_present(parameter)) return nullptr;
  const auto from = [&](const auto& values) {
    return decode(parameter, values, reader.origin, window, weights_.column_block, floats);
  };
  const auto as = [&](auto type) {
    return from(PlainValues<decltype(type)>{parameter.values, reader.coder, type});
  };
  const Type type = parameter.format.type;
  if (has_two_levels(parameter)) {
    from(TwoLevelValues(parameter, reader.coder, scratch_.grids[2]));
  } else if (!if_hot<kF16, kF32, kBF16, kF8, kE8M0, kS8, kU8>(type, as)) {
    as(type);
  }
  return floats;
}

Staged Parameters::by_row(int64_t first_row, int64_t step, int64_t count, Range blocks) {
  const Window window = {first_row, step, count, blocks};
  float* scales = read(scale_, window, scratch_.grids[0]);
  const float* factors = read(tensor_scale_, window, scratch_.grids[2]);
  if (const float unit = weights_.unit; scales && (factors || unit != 1)) {
    for (int64_t i = 0; i < count * length_of(blocks); i += kLanes) {
      const F32 scale = load<F32>(scales + i);
      store(scales + i, (factors ? scale * load<F32>(factors + i) : scale) * unit);
    }
  }
  return {scales, read(zero_point_, window, scratch_.grids[1]), length_of(blocks)};
}

const float* Parameters::offsets_by_row(int64_t first_row, int64_t step, int64_t count,
                                        Range blocks) {
  return read(offset_, {first_row, step, count, blocks}, scratch_.grids[1]);
}

Parameters::Window Parameters::window_of(Range blocks, Range outputs) const {
  if (!weights_.is_kn) return {outputs.begin, 1, length_of(outputs), blocks};
  return {blocks.begin * weights_.row_block, weights_.row_block, length_of(blocks),
          blocks_of(outputs, weights_.column_block)};
}

bool Parameters::is_stored_by_output(Range blocks) const {
  return (weights_.is_kn ? weights_.column_block : length_of(blocks)) == 1;
}

const float* Parameters::to_lines(const float* grid, Range blocks, Range outputs,
                                  float* lines) const {
  if (!grid || is_stored_by_output(blocks)) return grid;
  const int64_t count = length_of(blocks), stride = ceil_to(length_of(outputs), kLanes);
  weights_.is_kn ? repeat(grid, count, weights_.column_block, outputs, lines, stride)
                 : transpose_grid(grid, count, length_of(outputs), lines, stride);
  return lines;
}

Staged Parameters::by_output(Range blocks, Range outputs) {
  const Window window = window_of(blocks, outputs);
  const Staged grid = by_row(window.first_row, window.step, window.rows, window.blocks);
  return {to_lines(grid.scales, blocks, outputs, scratch_.lines[0]),
          to_lines(grid.zero_points, blocks, outputs, scratch_.lines[1]),
          is_stored_by_output(blocks) ? length_of(outputs) : ceil_to(length_of(outputs), kLanes)};
}

const float* Parameters::offsets_by_output(Range blocks, Range outputs) {
  const float* grid = read(offset_, window_of(blocks, outputs), scratch_.grids[1]);
  return to_lines(grid, blocks, outputs, scratch_.lines[1]);
}

}  // namespace jaxquant::JQ_BUILD
