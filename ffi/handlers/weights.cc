#include "handlers/weights.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "handlers/formats.h"

namespace jaxquant {
namespace {

using Axis = IndexMap::Axis;
enum class Role { kBatch, kRow, kColumn };

// Builds three maps from the last stored axis to the first, merging axes wherever it can.
class Maps {
 public:
  Maps(IndexMap& matrices, IndexMap& rows, IndexMap& columns) : maps_{&matrices, &rows, &columns} {
    for (IndexMap* map : maps_) map->rank = 1, map->axes[0] = {1, 1, 0};
  }

  void add(Role role, Axis outer) {
    if (outer.length == 1) return;
    IndexMap& map = *maps_[int(role)];
    Axis& inner = map.axes[map.rank - 1];
    const int64_t length = inner.length * outer.length;
    if (inner.stride == 0) {
      inner = {length, inner.length * outer.block, outer.stride};
    } else if (outer.block == 1 && outer.stride * inner.block == inner.stride * inner.length &&
               inner.length % inner.block == 0) {
      inner.length = length;
    } else {
      map.axes[map.rank++] = outer;
    }
  }

 private:
  IndexMap* maps_[3];
};

// The size of the aligned blocks within which the offset is constant, or 0 if it always is.
int64_t block_of(const IndexMap& map) {
  const auto [length, block, stride] = map.axes[0];
  return stride == 0 ? 0 : map.rank == 1 ? block : std::gcd(length, block);
}

struct Axes {
  Shape shape, blocks;  // Of the codes.
  int rank;
  Role roles[kMaxAxes];
  // Those of `shape`, but the inputs' along batch axes that count matrices, and 1 along the others.
  int64_t lengths[kMaxAxes];
};

Axes axes_of(Call& call, const Array& data, const Shape& inputs) {
  Axes axes = {call.shape_of_codes(data), {}, int(data.shape.size()), {}, {}};
  axes.blocks = call.blocks(axes.shape);
  const auto counts = call.attribute<xla::ffi::Span<const int64_t>>("axis_counts");
  require(counts.size() == 3 && axes.rank <= kMaxAxes &&
              std::all_of(counts.begin(), counts.end(),
                          [&](int64_t n) { return 0 <= n && n <= axes.rank; }) &&
              counts[0] + counts[1] + counts[2] <= axes.rank && counts[2] > 0,
          "the weights must have the axes of a batch of matrices");
  Role* role = std::fill_n(axes.roles, axes.rank - counts[0] - counts[1] - counts[2], Role::kBatch);
  role = std::fill_n(std::fill_n(role, counts[0], Role::kRow), counts[1], Role::kBatch);
  std::fill_n(role, counts[2], Role::kColumn);

  size_t batch = axes.rank - counts[0] - counts[2];
  require(inputs.size() > batch, "the inputs must have the weights' batch axes");
  // Trailing batches that share their weights are simply more rows of inputs.
  bool counts_matrices = false;
  for (int i = axes.rank - 1; i >= 0; --i) {
    axes.lengths[i] = axes.shape[i];
    if (axes.roles[i] != Role::kBatch) continue;
    const int64_t length = inputs[--batch];
    require(axes.shape[i] == 1 || axes.shape[i] == length, "the batch axes must match");
    counts_matrices |= axes.shape[i] > 1;
    if (counts_matrices) axes.lengths[i] = length;
  }
  return axes;
}

// Returns the shape of the values that the two levels stand for.
Shape describe_factors(const ParameterArrays& arrays, WeightParameter& parameter) {
  const auto& [values, factors, format, padding, axis, run] = arrays;
  const int bits = bits_of(format.type);
  require(is_integer(format.type) && bits <= 8 && bits % 2 == 0 && bits_of(values.type()) == 8,
          "a parameter's first level must be integers of 2, 4, 6 or 8 bits");
  require(0 <= padding && padding < 4, "the padding must be less than a byte");
  const int64_t length = values.shape.back() * 8 / bits - padding;
  require(divide_up(length * bits, 8) == values.shape.back(), "a first level must fill its bytes");
  require(run >= 8 && (run & (run - 1)) == 0, "a run must be a power of two long, and at least 8");
  require(axis == -1 || (axis == -2 && values.shape.size() > 1),
          "runs must lie along one of the last two axes");
  Shape shape = values.shape;
  shape.back() = length;
  Shape runs = shape;
  runs.end()[axis] = divide_up(shape.end()[axis], run);
  pad(factors.of_values().of_shape(runs).stream, parameter.factors);
  parameter.format = format, parameter.factor_format = factors.stream.format;
  parameter.run_shift = __builtin_ctzll(run);
  parameter.row_length = axis == -1 && length % run == 0 ? product(shape) : length;
  parameter.column_length = axis == -1 ? 0 : shape.end()[axis];
  return shape;
}

void describe_parameter(const ParameterArrays& arrays, const Axes& axes,
                        WeightParameter& parameter) {
  const Array& array = arrays.values;
  parameter.format = array.stream.format, parameter.factor_format = {};
  Maps maps(parameter.matrices, parameter.rows, parameter.columns);
  if (!array) return;
  require(bits_of(array.type()) >= 8 && int(array.shape.size()) == axes.rank,
          "a parameter must have whole bytes, and the rank of its array");
  pad(array.stream, parameter.values);
  const Shape& shape = arrays.factors ? describe_factors(arrays, parameter) : array.shape;
  int64_t stride = 1;
  for (int i = axes.rank - 1; i >= 0; stride *= shape[i--]) {
    const int64_t count = shape[i], block = count == axes.shape[i] ? 1 : axes.blocks[i];
    require(count == 1 || count == divide_up(axes.shape[i], block),
            "a parameter's shape must fit its array's groups");
    maps.add(axes.roles[i], {axes.lengths[i], block, count == 1 ? 0 : stride});
  }
}

// They come from memory while the call is still being read.
void prefetch_ends(const Stream& stream) {
  __builtin_prefetch(stream.data);
  __builtin_prefetch(address_of(stream, stream.size - 1));
}

}  // namespace

void pad(const Stream& stream, Padded& padded) {
  const int64_t bytes = stream.size * (bits_of(stream.format.type) / 8);
  padded.data = stream.data;
  padded.tail_begin = std::max<int64_t>(bytes - kMaxRead, 0);
  std::memset(padded.tail, 0, sizeof padded.tail);
  std::memcpy(padded.tail, padded.data + padded.tail_begin, bytes - padded.tail_begin);
}

WeightArrays read_weights(Call& call) {
  // For the scale and the zero point: a format, and then the padding, the axis and the run.
  constexpr int kRow = kFormatRow + 3;
  const auto levels = call.attribute<xla::ffi::Span<const int64_t>>("first_levels");
  require(levels.size() == 2 * kRow, "the scale and the zero point must each have nine numbers");
  const auto parameter = [&](const int64_t* row) -> ParameterArrays {
    const Format format = parse_format(row);
    if (codec_of(format.type) == Codec::kAbsent) return {call.operand()};
    ParameterArrays arrays = {call.operand(), call.operand(), format,
                              row[kRow - 3],  row[kRow - 2],  row[kRow - 1]};
    require(arrays.values && arrays.factors && !call.operand() && !call.operand(),
            "a parameter with two levels must have codes and scales, and nothing else");
    return arrays;
  };
  return {call.operand(), parameter(&levels[0]), parameter(&levels[kRow]), {call.operand()}};
}

int64_t describe_weights(Call& call, const WeightArrays& arrays, const Shape& inputs,
                         Weights& weights) {
  for (const Array* array : {&arrays.data, &arrays.scale.values}) {
    if (*array) prefetch_ends(array->stream);
  }
  const Axes axes = axes_of(call, arrays.data, inputs);
  const Stream codes = call.codes(arrays.data, axes.shape);
  weights.format = codes.format;
  weights.is_kn = call.flag("is_kn");
  weights.unit = 1;
  pad(arrays.data.stream, weights.codes);

  IndexMap rows, columns;
  Maps maps(weights.matrices, rows, columns);
  int64_t totals[] = {1, 1, 1}, stride = bits_of(arrays.data.type()) / 8;
  for (int i = axes.rank - 1; i >= 0; stride *= arrays.data.shape[i--]) {
    maps.add(axes.roles[i], {axes.lengths[i], 1, axes.shape[i] == 1 ? 0 : stride});
    totals[int(axes.roles[i])] *= axes.lengths[i];
  }
  weights.rows = totals[int(Role::kRow)];
  weights.columns = totals[int(Role::kColumn)];
  weights.row_stride = rows.axes[0].stride;
  require(codes.ragged_row == 0 || codes.ragged_row == weights.columns,
          "padded rows must be the matrix's rows");

  const auto& [_, scale, zero_point, tensor_scale] = arrays;
  if (scale && !scale.factors) scale.values.of_type({kF32, kF16, kBF16, kF8, kE8M0});
  if (tensor_scale) tensor_scale.values.of_type({kF32});
  const bool is_offset =
      zero_point && (zero_point.factors || !is_integer(zero_point.values.type()));
  if (is_offset && !zero_point.factors) zero_point.values.of_values();
  require(is_offset ? bool(scale) : !zero_point || is_integer(codes.format.type),
          "only integer codes may have a zero point, and only scaled ones an offset");
  const ParameterArrays absent = {};
  describe_parameter(scale, axes, weights.scale);
  describe_parameter(is_offset ? absent : zero_point, axes, weights.zero_point);
  describe_parameter(is_offset ? zero_point : absent, axes, weights.offset);
  describe_parameter(tensor_scale, axes, weights.tensor_scale);
  const auto common_block = [&](IndexMap WeightParameter::* map, int64_t length) {
    const int64_t block =
        std::gcd(std::gcd(block_of(weights.scale.*map), block_of(weights.zero_point.*map)),
                 std::gcd(block_of(weights.offset.*map), block_of(weights.tensor_scale.*map)));
    return block ? block : length;
  };
  weights.row_block = common_block(&WeightParameter::rows, weights.rows);
  weights.column_block = common_block(&WeightParameter::columns, weights.columns);
  weights.k_block = weights.is_kn ? weights.row_block : weights.column_block;
  return totals[int(Role::kBatch)];
}

}  // namespace jaxquant
