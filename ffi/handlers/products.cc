// The handlers that multiply by quantized weights.

#include <algorithm>
#include <atomic>
#include <memory>
#include <new>

#include "handlers/handlers.h"
#include "handlers/workers.h"

namespace jaxquant {
namespace {

// Kept by each thread, since faulting it in again would cost more than a small product.
float* scratch_of_this_thread() {
  struct alignas(64) Scratch {
    float floats[kScratchFloats];
  };
  thread_local std::unique_ptr<Scratch> scratch;
  if (!scratch) scratch.reset(new (std::nothrow) Scratch);
  return scratch ? scratch->floats : nullptr;
}

// (*batch, *rows, terms) times (*batch, matrix), where a batch axis of the weights may be 1.
class Product {
 public:
  Product(Call& call, const Array& input, const Shape& weights, const Array& output) {
    const int64_t row_axes = call.attribute<int64_t>("row_axes"),
                  column_axes = call.attribute<int64_t>("column_axes");
    const auto rank = int64_t(weights.size());
    require(
        1 <= column_axes && column_axes <= rank && 0 <= row_axes && row_axes <= rank - column_axes,
        "the weights must have the axes of a matrix");
    const auto columns_begin = weights.end() - column_axes, rows_begin = columns_begin - row_axes;
    const int64_t rows = product(rows_begin, columns_begin),
                  columns = product(columns_begin, weights.end());
    shape_ = call.flag("sums_rows") ? ProductShape{rows, columns, true}
                                    : ProductShape{columns, rows, false};

    matrices_.assign(weights.begin(), rows_begin);
    require(input.shape.size() > matrices_.size() && input.shape.back() == shape_.terms,
            "the input's last axis must match the weights");
    Shape result = input.shape;
    result.back() = shape_.outputs;
    output.of_shape(result);
    // Batches that share their weights are simply more rows.
    while (!matrices_.empty() && matrices_.back() == 1) matrices_.pop_back();
    batches_.assign(input.shape.begin(), input.shape.begin() + matrices_.size());
    for (size_t i = 0; i < batches_.size(); ++i)
      require(matrices_[i] == 1 || matrices_[i] == batches_[i], "the batch axes must match");
    rows_ = input.stream.size / shape_.terms / product(batches_);
  }

  const ProductShape& shape() const { return shape_; }

  template <class Job>
  void run(Call& call, void (*kernel)(const Job&, const Panel&, float*), const Job& job) const {
    // Decoding a weight costs about as much as using it for four rows.
    const Workers workers(call.pool(),
                          product(batches_) * divide_up(rows_, 4) * shape_.terms * shape_.outputs);
    // Long runs of each stored row stream best.
    const int64_t widest = shape_.sums_rows && rows_ <= kFewRows ? kWidePanel : kNarrowPanel;
    const int64_t wanted =
        divide_up(divide_up(shape_.outputs, widest), workers.count()) * workers.count();
    const int64_t width =
        divide_up(divide_up(shape_.outputs, wanted), kPanelAlignment) * kPanelAlignment;
    const int64_t across = divide_up(shape_.outputs, width), down = divide_up(rows_, kPanelRows);

    std::atomic<bool> out_of_memory = false;
    workers.run(product(batches_) * down * across, [&](int64_t task, int) {
      const int64_t batch = task / across / down, row = task / across % down * kPanelRows,
                    output = task % across * width;
      const Panel panel = {{batch * rows_ + row, batch * rows_ + std::min(row + kPanelRows, rows_)},
                           {output, std::min(output + width, shape_.outputs)},
                           matrix_of(batch)};
      if (float* scratch = scratch_of_this_thread()) {
        kernel(job, panel, scratch);
      } else {
        out_of_memory = true;
      }
    });
    if (out_of_memory) throw std::bad_alloc();
  }

 private:
  int64_t matrix_of(int64_t batch) const {
    int64_t matrix = 0, stride = 1;
    for (size_t i = batches_.size(); i-- > 0; batch /= batches_[i]) {
      matrix += batch % matrices_[i] * stride;
      stride *= matrices_[i];
    }
    return matrix;
  }

  ProductShape shape_;
  Shape batches_, matrices_;
  int64_t rows_;
};

}  // namespace

void handle_matmul(Call& call) {
  const Array input = call.operand(), data = call.operand();
  const Array scale = call.operand(), zero_point = call.operand(), tensor_scale = call.operand(),
              output = call.result();
  const Shape shape = call.shape_of_codes(data);
  const Product product(call, input.of_values(), shape, output.of_values());

  MatmulJob job = {input.stream, output.stream, {}, product.shape()};
  job.weights.codes = call.codes(data, shape);
  job.weights.output.format.type = kF32;
  job.weights.affine = call.affine(shape, scale, zero_point, tensor_scale);
  const int64_t columns = job.shape.sums_rows ? job.shape.outputs : job.shape.terms;
  require(job.weights.codes.ragged_row == 0 || job.weights.codes.ragged_row == columns,
          "padded rows must be the matrix's rows");

  product.run(call, call.build().kernels.matmul, job);
}

void handle_integer_matmul(Call& call) {
  const Array input = call.operand(), input_scale = call.operand(),
              input_zero_point = call.operand();
  const Array data = call.operand(), scale = call.operand(), zero_point = call.operand(),
              output = call.result();
  const Shape shape = call.shape_of_codes(data);
  const Product product(call, input.of_type({kS8, kU8}), shape,
                        output.of_type({scale ? kF32 : kS32}));
  const Stream weights = call.codes(data, shape);
  Array{weights, shape}.of_type({kS4, kU4, kS8, kU8});
  require(call.attribute<int64_t>("row_axes") == 1 && call.attribute<int64_t>("column_axes") == 1,
          "integer weights must have one axis of each kind");

  const int64_t terms = product.shape().terms,
                block = std::min(call.attribute<int64_t>("block"), terms);
  require(block == terms || (block > 0 && block % 8 == 0 && scale),
          "blocks must have scales, and a multiple of 8 terms");
  require(bool(scale) == bool(input_scale), "both operands must have scales, or neither");
  const int64_t blocks = divide_up(terms, block);
  Shape input_groups = input.shape, weight_groups = shape;
  input_groups.back() = weight_groups[shape.size() - (product.shape().sums_rows ? 2 : 1)] = blocks;
  const auto checked = [](const Array& array, const Shape& groups,
                          std::initializer_list<Type> types) {
    return array ? array.of_type(types).of_shape(groups).stream : Stream{};
  };

  // The spare cache line keeps rows whose length is a power of two from evicting each other.
  const int64_t rows = input.stream.size / terms, stride = divide_up(terms, 64) * 64 + 64,
                sums_stride = stride / 8;
  const std::unique_ptr<int8_t[]> prepared(new int8_t[(rows + 1) * stride]);
  const std::unique_ptr<uint32_t[]> running_sums(new uint32_t[(rows + 1) * sums_stride]);
  const IntegerMatmulJob job = {input.stream,
                                checked(input_scale, input_groups, {kF32}),
                                checked(input_zero_point, input_groups, {kS8, kU8, kS32}),
                                weights,
                                checked(scale, weight_groups, {kF32}),
                                checked(zero_point, weight_groups, {kS8, kU8, kS32}),
                                output.stream,
                                product.shape(),
                                block,
                                blocks,
                                prepared.get(),
                                running_sums.get(),
                                rows,
                                stride,
                                sums_stride};

  const IntegerKernels& kernels = call.build().integer_kernels;
  Workers(call.pool(), input.stream.size).run(rows + 1, [&](int64_t row, int) {
    kernels.prepare_inputs(job, {row, row + 1});
  });
  product.run(call, kernels.matmul, job);
}

}  // namespace jaxquant
