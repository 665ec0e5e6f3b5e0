#include "kernels/products/parameters.h"

namespace jaxquant::JQ_BUILD {
namespace {

struct Window {
  int64_t first_row, step, rows;
  Range blocks;
  int64_t column_block;
};

bool is_constant(const IndexMap& map) { return map.rank == 1 && map.axes[0].stride == 0; }

// Whether the offset grows by `stride` after each `block` indices, all the way.
bool has_pace(const IndexMap& map, int64_t block, int64_t stride) {
  return map.rank == 1 && map.axes[0].block == block && map.axes[0].stride == stride;
}

// Whole vectors are written from left to right, each covering what the last one overshot.
template <class Stored>
JQ_NOINLINE bool decode(const WeightParameter& parameter, const Coder& shared, Stored type,
                        int64_t origin, Window window, float* floats) {
  const Coder coder = shared;
  const int64_t width = bits_of(type) / 8;
  const auto vector_at = [&](int64_t offset) JQ_INLINE_LAMBDA {
    return coder.read(type, readable_at(parameter.values, offset * width), 0);
  };
  int64_t rows = window.rows, count = length_of(window.blocks);
  const bool is_dense = has_pace(parameter.columns, window.column_block, 1);
  const bool is_flat = is_constant(parameter.columns);
  const bool rows_join = (is_dense || count == 1) && has_pace(parameter.rows, window.step, count);
  if (rows_join || (is_flat && is_constant(parameter.rows))) count *= rows, rows = 1;
  // The next window usually lies as far on as this one is long.
  const int64_t ahead = max(rows * parameter.rows.axes[0].stride * width, 2 * kStreamAhead);
  const int64_t column =
      is_dense ? window.blocks.begin
               : offset_of(parameter.columns, window.blocks.begin * window.column_block);

  for (int64_t row = 0; row < rows; ++row, floats += count) {
    const int64_t start = origin + offset_of(parameter.rows, window.first_row + row * window.step);
    if (is_dense || rows_join || count == 1) {
      for (int64_t i = 0; i < count; i += kLanes) {
        prefetch(parameter.values.data, (start + column + i) * width + ahead);
        store(floats + i, vector_at(start + column + i));
      }
    } else if (is_flat) {
      const F32 value = splat(vector_at(start)[0]);
      for (int64_t i = 0; i < count; i += kLanes) store(floats + i, value);
    } else {
      for (int64_t i = 0; i < count; ++i) {
        const int64_t index = (window.blocks.begin + i) * window.column_block;
        floats[i] = vector_at(start + offset_of(parameter.columns, index))[0];
      }
    }
  }
  return true;
}

// From a value for each block of each output, to a line of outputs for each block.
void turn(const float* grid, int64_t blocks, int64_t outputs, float* lines, int64_t stride) {
  for (int64_t n = 0; n < outputs; n += kLanes) {
    for (int64_t first = 0; first < blocks; first += kLanes) {
      F32 square[kLanes];
      JQ_UNROLL for (int i = 0; i < kLanes; ++i) square[i] =
          load<F32>(grid + (n + i) * blocks + first);
      transpose(square);
      JQ_UNROLL for (int i = 0; i < kLanes; ++i) {
        if (first + i < blocks) store(lines + (first + i) * stride + n, square[i]);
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

Parameters::Parameters(const Weights& weights, int64_t matrix, Scratch& scratch)
    : weights_(weights),
      scale_{weights.scale, Coder(weights.scale.format), offset_of(weights.scale.matrices, matrix)},
      zero_point_{weights.zero_point, Coder(weights.zero_point.format),
                  offset_of(weights.zero_point.matrices, matrix)},
      tensor_scale_{weights.tensor_scale, Coder(weights.tensor_scale.format),
                    offset_of(weights.tensor_scale.matrices, matrix)},
      scratch_(scratch) {}

Staged Parameters::by_row(int64_t first_row, int64_t step, int64_t count, Range blocks) {
  const Window window = {first_row, step, count, blocks, weights_.column_block};
  const auto read = [&](const Reader& reader, float* floats) -> float* {
    if (!is_present(reader.parameter)) return nullptr;
    const auto as = [&](auto type) {
      return decode(reader.parameter, reader.coder, type, reader.origin, window, floats);
    };
    const Type type = reader.parameter.format.type;
    if (!if_hot<kF16, kF32, kBF16, kF8, kE8M0, kS8, kU8>(type, as)) as(type);
    return floats;
  };
  float* scales = read(scale_, scratch_.grids[0]);
  const float* factors = read(tensor_scale_, scratch_.grids[2]);
  if (const float unit = weights_.unit; scales && (factors || unit != 1)) {
    for (int64_t i = 0; i < count * length_of(blocks); i += kLanes) {
      const F32 scale = load<F32>(scales + i);
      store(scales + i, (factors ? scale * load<F32>(factors + i) : scale) * unit);
    }
  }
  return {scales, read(zero_point_, scratch_.grids[1]), length_of(blocks)};
}

Staged Parameters::by_output(Range blocks, Range outputs) {
  const int64_t count = length_of(blocks), block = weights_.column_block;
  const Staged grid = weights_.sums_rows
                          ? by_row(blocks.begin * weights_.row_block, weights_.row_block, count,
                                   blocks_of(outputs, block))
                          : by_row(outputs.begin, 1, length_of(outputs), blocks);
  if (weights_.sums_rows ? block == 1 : count == 1)
    return {grid.scales, grid.zero_points, length_of(outputs)};

  const int64_t stride = ceil_to(length_of(outputs), kLanes);
  const auto spread = [&](const float* values, float* lines) -> float* {
    if (!values) return nullptr;
    weights_.sums_rows ? repeat(values, count, block, outputs, lines, stride)
                       : turn(values, count, length_of(outputs), lines, stride);
    return lines;
  };
  return {spread(grid.scales, scratch_.lines[0]), spread(grid.zero_points, scratch_.lines[1]),
          stride};
}

}  // namespace jaxquant::JQ_BUILD
