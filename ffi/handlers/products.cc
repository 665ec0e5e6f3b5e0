// The handlers that multiply by quantized weights.

#include "handlers/products.h"

#include <algorithm>

#include "handlers/handlers.h"
#include "handlers/multiply.h"

namespace jaxquant {
namespace {

void describe_levels(Call& call, Weights& weights) {
  if (is_trellis(weights.format.type)) return;
  if (is_integer(weights.format.type)) {
    return require(bits_of(weights.format.type) <= 8, "integer codes must have up to 8 bits");
  }
  const auto levels = call.attribute<xla::ffi::Span<const int8_t>>("levels");
  const auto unit = call.attribute<xla::ffi::Span<const float>>("unit");
  require(bits_of(weights.format.type) <= 4 && levels.size() == 16 && unit.size() == 1,
          "other codes must have up to 4 bits, 16 levels and a unit");
  std::copy(levels.begin(), levels.end(), weights.levels);
  weights.unit = unit[0];
}

// `block` is that of the inputs, or longer than K. Each of their elements holds `packed` values.
void describe_inputs(const ProductArrays& arrays, int64_t block, int packed, ProductJob& job) {
  Shape shape = arrays.input.shape;
  require(shape.back() == divide_up(job.k, packed) && block > 0,
          "the input must match the weights");
  shape.back() = job.n;
  arrays.output.of_shape(shape);

  Inputs& inputs = job.inputs;
  inputs.block = std::min(block, job.k);
  shape.back() = divide_up(job.k, inputs.block);
  for (const Array* array : {&arrays.scale, &arrays.zero_point}) {
    if (*array) array->of_shape(shape);
  }
}

void skip_rows(ProductJob& job, int64_t rows, int packed) {
  Inputs& inputs = job.inputs;
  const int64_t bytes = rows * divide_up(job.k, packed) * (bits_of(inputs.format.type) / 8);
  const int64_t blocks = rows * divide_up(job.k, inputs.block);
  inputs.values.data += bytes, inputs.values.tail_begin -= bytes;
  if (inputs.scales) inputs.scales += blocks;
  if (inputs.zero_points) inputs.zero_points += blocks;
}

// Along the last batch axis, each input has the index of its matrix. Neighbours with the same index
// are multiplied together, and a matrix that no index selects is never read.
void multiply_gathered(Call& call, const ProductKernels& kernels, const ProductJob& all,
                       const Array& indices, int64_t choices, int packed) {
  const auto* selected = reinterpret_cast<const int32_t*>(indices.stream.data);
  const auto matrix_of = [&](int64_t i) {
    return i / indices.shape.back() * choices + std::clamp<int64_t>(selected[i], 0, choices - 1);
  };
  const auto place_of = [&](int64_t i) { return offset_of(all.weights.matrices, matrix_of(i)); };
  const int64_t count = indices.stream.size, rows = all.output.size / all.n / count;
  for (int64_t first = 0, end = 0; first < count; first = end) {
    while (end < count && place_of(end) == place_of(first)) ++end;
    ProductJob job = all;
    narrow_results(job, {first * rows, end * rows}, matrix_of(first));
    skip_rows(job, first * rows, packed);
    multiply(call.pool(), kernels, &job);
  }
}

// The shape of the input, with as many batches as there are matrices to choose from.
Shape batch_of(const ProductArrays& arrays, int64_t choices) {
  Shape batch = arrays.input.shape;
  const Shape& shape = arrays.indices.of_type({kS32}).shape;
  require(choices > 1 && !shape.empty() && shape.size() < batch.size() &&
              std::equal(shape.begin(), shape.end(), batch.begin()),
          "there must be an index for each batch of inputs, among several matrices");
  batch[shape.size() - 1] = choices;
  return batch;
}

template <class Complete>
void handle_product(Call& call, int64_t block, Complete complete, int packed = 1) {
  ProductJob jobs[kMaxProducts];
  const ProductKernels* kernels = nullptr;
  int count = 0;
  for (const ProductArrays& arrays : read_products(call, call.result_count())) {
    const Array& indices = arrays.indices;
    const int64_t choices = indices ? call.attribute<int64_t>("choices") : 0;
    ProductJob& job = jobs[count];
    const int64_t matrices = describe_product(
        call, arrays, indices ? batch_of(arrays, choices) : arrays.input.shape, job);
    describe_inputs(arrays, block, packed, job);
    kernels = &complete(call, job);
    if (indices) {
      require(matrices == indices.stream.size / indices.shape.back() * choices,
              "the indices must be along the weights' last batch axis");
      multiply_gathered(call, *kernels, job, indices, choices, packed);
    } else {
      require(count == 0 || job.k == jobs[0].k, "all weights must have the same K");
      ++count;
    }
  }
  if (count) multiply(call.pool(), *kernels, jobs, count);
}

const ProductKernels& in_bits(Call& call, ProductJob& job) {
  const Weights& weights = job.weights;
  const Inputs& inputs = job.inputs;
  require(weights.format.type == kCodebook1 && !weights.is_kn && inputs.format.type == kU8,
          "both operands must be bits that are packed along K");
  describe_levels(call, job.weights);
  require(weights.levels[0] == -1 && weights.levels[1] == 1, "the levels must be -1 and 1");
  require(job.output.format.type != kS32 && inputs.scales && !inputs.zero_points &&
              !is_present(weights.offset),
          "both operands must have scales, and no zero points or offsets");
  for (const int64_t block : {inputs.block, weights.k_block})
    require(block == job.k || block % 32 == 0, "blocks must hold whole words of bits");
  return call.build().binary_product;
}

}  // namespace

std::vector<ProductArrays> read_products(Call& call, size_t count) {
  require(0 < count && count <= kMaxProducts, "a call must have one to four products");
  const Array input = call.operand(), scale = call.operand(), zero_point = call.operand();
  require(!call.operand(), "the inputs' scales must have one level");
  std::vector<ProductArrays> products;
  products.reserve(count);
  while (products.size() < count)
    products.push_back({input, scale, zero_point, read_weights(call), call.operand(), {}});
  for (ProductArrays& arrays : products) arrays.output = call.result();
  return products;
}

int64_t describe_product(Call& call, const ProductArrays& arrays, const Shape& batch,
                         ProductJob& job) {
  const int64_t matrices = describe_weights(call, arrays.weights, batch, job.weights);
  job.k = job.weights.is_kn ? job.weights.rows : job.weights.columns;
  job.n = job.weights.is_kn ? job.weights.columns : job.weights.rows;
  const Array& output = arrays.output;
  job.output = (arrays.weights.scale ? output.of_values() : output.of_type({kS32})).stream;
  job.m = job.output.size / job.n / matrices;
  job.first_matrix = 0;

  Inputs& inputs = job.inputs;
  inputs.format = arrays.input.of_type({kF32, kF16, kBF16, kF8, kS8, kU8}).stream.format;
  pad(arrays.input.stream, inputs.values);
  const auto data_of = [&](const Array& array, Type type) -> const void* {
    return array ? array.of_type({type}).stream.data : nullptr;
  };
  inputs.scales = static_cast<const float*>(data_of(arrays.scale, kF32));
  inputs.zero_points = static_cast<const int32_t*>(data_of(arrays.zero_point, kS32));
  inputs.are_rectified = false;
  inputs.pixels = job.result_pixels = nullptr;
  return matrices;
}

const ProductKernels& in_floats(Call& call, const ProductJob& job) {
  require(job.output.format.type != kS32 && !job.inputs.zero_points,
          "the weights must have a scale, and the inputs no zero point");
  return call.build().float_product;
}

const ProductKernels& in_integers(Call& call, ProductJob& job) {
  describe_levels(call, job.weights);
  job.inputs.formula = call.option<Formula>("formula", {"divide", "reciprocal"});

  const Inputs& inputs = job.inputs;
  const bool is_scaled = job.output.format.type != kS32,
             holds_codes = is_integer(inputs.format.type);
  require(holds_codes ? bool(inputs.scales) == is_scaled
                      : is_scaled && !inputs.scales && !inputs.zero_points,
          "codes must have scales if the weights do, and floats no parameters");
  const auto fits = [&](int64_t block, int64_t multiple) {
    return block == job.k || (is_scaled && block % multiple == 0);
  };
  const int64_t run = bits_of(job.weights.format.type) <= 2 ? 16 : 8;
  require(fits(inputs.block, holds_codes ? run : 16) && fits(job.weights.k_block, run),
          "blocks must have scales, and hold whole runs of codes");
  return call.build().integer_product;
}

void handle_matmul(Call& call) { handle_product(call, INT64_MAX, in_floats); }

void handle_integer_matmul(Call& call) {
  handle_product(call, call.attribute<int64_t>("block"), in_integers);
}

void handle_binary_matmul(Call& call) {
  handle_product(call, call.attribute<int64_t>("block"), in_bits, 8);
}

}  // namespace jaxquant
