// Products with so few input rows that decoding the weights is much of the work. Codes go from
// memory to a register, and are decoded again for every few rows.

#include <initializer_list>

#include "kernels/products/matmul.h"

namespace jaxquant::JQ_BUILD {
namespace {

constexpr int kRowsAtOnce = kRegisters == 32 ? 4 : 3;

template <class Body>
JQ_INLINE void for_each_few_rows(int64_t rows, Body body) {
  for (int64_t m = 0; m < rows; m += kRowsAtOnce) {
    with_count<kRowsAtOnce>(rows - m, [&](auto count) { body(m, count); });
  }
}

// Sixteen nibbles load fastest as two interleaved halves. It is cheaper to reorder the inputs or
// the sums once, than to put every vector of weights in order.
constexpr bool is_interleaved(Type type) { return kLanes == 16 && bits_of(type) == 4; }
constexpr int interleaved_lane(int i) { return i / 2 + i % 2 * (kLanes / 2); }
constexpr int ordered_lane(int i) { return i % (kLanes / 2) * 2 + i / (kLanes / 2); }

JQ_INLINE I32 interleaved_codes(const uint8_t* row, int64_t i) {
  return I32(U32(load<uint64_t>(row + (i >> 1)) - U64{}) >> U32(lane_numbers() / 2 * 4));
}

// Weights stored (out, in), with blocks of whole vectors along the terms.
namespace dots {

constexpr int kOutputs = 4;

struct WeightRows {
  const uint8_t* codes[kOutputs];
  const float *scales[kOutputs], *zero_points[kOutputs];
};

// Dequantizes one block of one output.
template <class Codes>
class BlockReader {
 public:
  BlockReader() = default;

  JQ_INLINE BlockReader(const Coder& coder, float scale, float zero_point)
      : scale_(splat(scale)), zero_point_(splat(zero_point)) {
    // A table that fits one register is scaled once for the whole block.
    if (is_interleaved(Codes{})) table_ = (load<F32>(&coder.table()) - zero_point_) * scale_;
  }

  // With kScaled false, the caller applies `scale()` to the block's sum.
  template <bool kScaled>
  JQ_INLINE F32 read(const Coder& coder, const uint8_t* row, int64_t i) const {
    if constexpr (is_interleaved(Codes{})) {
      return look_up(load<Table>(&table_), interleaved_codes(row, i));
    }
    F32 level = coder.read(Codes{}, row, i);
    if (is_integer(Codes{})) level -= zero_point_;
    return kScaled ? level * scale_ : level;
  }

  F32 scale() const { return scale_; }

 private:
  F32 scale_, zero_point_, table_ = {};
};

// A block that is `Known` is unrolled, and has no zero point.
template <int kRows, class Codes, class Block>
JQ_NOINLINE bool accumulate(const Coder& shared, Block block, const WeightRows& w, Rows inputs,
                            int64_t terms, Rows sums) {
  constexpr bool kIsKnown = !std::is_integral_v<Block>;
  constexpr int kBits = bits_of(Codes{});
  // One row has registers to spare for a block's own sums, which saves a product for each weight.
  constexpr bool kScalesSums = kRows == 1 && !is_interleaved(Codes{});
  const Coder coder = shared;
  const int64_t length = block, ahead = max(kStreamAhead, kOutputs * terms * kBits / 8);
  F32 total[kRows][kOutputs] = {};
  for (uint64_t first = 0, group = 0; first < uint64_t(terms); first += length, ++group) {
    BlockReader<Codes> readers[kOutputs];
    JQ_UNROLL for (int n = 0; n < kOutputs; ++n) {
      const float zero_point = !kIsKnown && w.zero_points[0] ? w.zero_points[n][group] : 0;
      readers[n] = {coder, w.scales[n][group], zero_point};
    }
    // The next outputs follow these in memory, and are fetched at the pace that these are read.
    prefetch(w.scales[0], ahead / 4 + kOutputs * group * sizeof(float));
    F32 of_block[kRows][kOutputs] = {};
    auto& sum = kScalesSums ? of_block : total;
    const auto add_vector = [&](int64_t i) JQ_INLINE_LAMBDA {
      if (!kIsKnown || i % 32 == 0)
        prefetch(w.codes[0], ahead + (first + i) * (kOutputs * kBits / 8));
      JQ_UNROLL for (int n = 0; n < kOutputs; ++n) {
        const F32 weights =
            readers[n].template read<!kScalesSums>(coder, w.codes[n] + first * kBits / 8, i);
        JQ_UNROLL for (int m = 0; m < kRows; ++m) {
          sum[m][n] = multiply_add(load<F32>(inputs[m] + first + i), weights, sum[m][n]);
        }
      }
    };
    if constexpr (kIsKnown) {
      JQ_UNROLL for (int64_t i = 0; i < length; i += kLanes) add_vector(i);
    } else {
      for (int64_t i = 0; i < length; i += kLanes) add_vector(i);
    }
    JQ_UNROLL for (int n = 0; kScalesSums && n < kOutputs; ++n) {
      total[0][n] = multiply_add(of_block[0][n], readers[n].scale(), total[0][n]);
    }
  }
  JQ_UNROLL for (int m = 0; m < kRows; ++m) {
    JQ_UNROLL for (int n = 0; n < kOutputs; ++n) sums[m][n] = reduce_add(total[m][n]);
  }
  return true;
}

// A parameter with one value for each block of the flat weights, or one for all.
class Blocked {
 public:
  Blocked(const Parameter& parameter, int64_t terms, int64_t block)
      : spread_(parameter), parameter_(parameter), groups_(terms / block) {}

  void point_at(const Task& task, int64_t first, const float* (&rows)[kOutputs]) {
    if (!parameter_.values.data) return;
    const int64_t count = min<int64_t>(kOutputs, task.outputs - first);
    const bool is_one = parameter_.values.size == 1;
    const int64_t start = is_one ? 0 : task.stored_row(first) * groups_;
    const int64_t stride = is_one ? 0 : groups_;
    const float* values = spread_.groups(start, is_one ? 1 : count * groups_, false);
    for (int n = 0; n < kOutputs; ++n) rows[n] = values + min<int64_t>(n, count - 1) * stride;
  }

 private:
  Spread spread_;
  const Parameter& parameter_;
  int64_t groups_;
};

// The length of the blocks that scales and zero points share, or 0 if they lie any other way.
int64_t regular_block(const MatmulJob& job) {
  const int64_t terms = job.shape.terms;
  const auto block_of = [&](const Parameter& parameter) {
    if (parameter.values.size == 1) return terms;
    return parameter.grouping.rank == 1 ? parameter.grouping.axes[0].block : 0;
  };
  const Affine& affine = job.weights.affine;
  const int64_t block = block_of(affine.scale);
  if (block == 0 || block % kLanes || terms % block || terms / block * kOutputs > kTile) return 0;
  if (affine.zero_point.values.data && block_of(affine.zero_point) != block) return 0;
  return affine.tensor_scale.values.size <= 1 ? block : 0;
}

template <class Codes>
bool multiply(const Task& task, Codes type, Rows inputs) {
  const int64_t terms = task.job.shape.terms, block = regular_block(task.job);
  if (block == 0) return false;
  task.read_inputs(0, terms, inputs);
  for (int64_t m = 0; is_interleaved(type) && m < task.rows; ++m) {
    for (float* x = inputs[m]; x < inputs[m] + terms; x += kLanes) {
      store(x, shuffle<interleaved_lane>(load<F32>(x), F32{}));
    }
  }

  const DequantizeJob& weights = task.job.weights;
  const Coder coder(weights.codes.format);
  Blocked scales(weights.affine.scale, terms, block);
  Blocked zero_points(weights.affine.zero_point, terms, block);
  for (int64_t first = 0; first < task.outputs; first += kOutputs) {
    WeightRows w = {};
    for (int n = 0; n < kOutputs; ++n) {
      const int64_t output = min(first + n, task.outputs - 1);
      w.codes[n] = address_of(weights.codes, task.weight_index(0, output));
    }
    scales.point_at(task, first, w.scales);
    zero_points.point_at(task, first, w.zero_points);
    for_each_few_rows(task.rows, [&](int64_t m, auto rows) {
      const auto with_block = [&](auto length) {
        return accumulate<rows, Codes>(coder, length, w, inputs.from(m, 0), terms,
                                       task.sums.from(m, first));
      };
      if constexpr (bits_of(Codes{}) == 4) {
        if (!w.zero_points[0] && if_hot<int64_t{32}>(block, with_block)) return;
        if constexpr (decltype(rows)::value == 1) {
          if (!w.zero_points[0] && if_hot<int64_t{16}, int64_t{64}>(block, with_block)) return;
        }
      }
      with_block(block);
    });
  }

  if (const uint8_t* tensor_scale = weights.affine.tensor_scale.values.data) {
    for (int64_t m = 0; m < task.rows; ++m) {
      for (int64_t n = 0; n < task.outputs; ++n) task.sums[m][n] *= load<float>(tensor_scale);
    }
  }
  return true;
}

}  // namespace dots

// Weights stored (in, out). A pass takes some rows that share their parameters, so that a scale is
// applied to the pass's sum.
namespace strips {

// More rows than this evict each other when their length is a power of two.
constexpr int64_t kMostRowsInPass = 32;

struct Pass {
  const uint8_t* codes;
  int64_t row_bytes, terms;
  AffineView affine;
  Rows inputs, sums;
};

template <int kRows, int kVectors, bool kHasZeroPoint>
JQ_INLINE void accumulate_strip(const Coder& coder, Type type, const Pass& pass, int64_t n) {
  F32 partial[kRows][kVectors] = {}, zero_point[kVectors] = {};
  JQ_UNROLL for (int v = 0; kHasZeroPoint && v < kVectors; ++v) {
    zero_point[v] = pass.affine.zero_point.at(n + v * kLanes);
    if (is_interleaved(type)) zero_point[v] = shuffle<interleaved_lane>(zero_point[v], F32{});
  }
  const uint8_t* row = pass.codes + n * bits_of(type) / 8;
  for (int64_t k = 0; k < pass.terms; ++k, row += pass.row_bytes) {
    prefetch(row, pass.terms * pass.row_bytes);
    JQ_UNROLL for (int v = 0; v < kVectors; ++v) {
      F32 level = is_interleaved(type) ? look_up(coder.table(), interleaved_codes(row, v * kLanes))
                                       : coder.read(type, row, v * kLanes);
      if (kHasZeroPoint) level -= zero_point[v];
      JQ_UNROLL for (int m = 0; m < kRows; ++m) {
        partial[m][v] = multiply_add(splat(pass.inputs[m][k]), level, partial[m][v]);
      }
    }
  }
  JQ_UNROLL for (int v = 0; v < kVectors; ++v) {
    const F32 scale = pass.affine.scale.at(n + v * kLanes);
    JQ_UNROLL for (int m = 0; m < kRows; ++m) {
      F32 sum = partial[m][v];
      if (is_interleaved(type)) sum = shuffle<ordered_lane>(sum, F32{});
      float* total = pass.sums[m] + n + v * kLanes;
      store(total, multiply_add(sum, scale, load<F32>(total)));
    }
  }
}

template <int kRows, bool kHasZeroPoint, class Codes>
JQ_NOINLINE void accumulate(const Coder& shared, Codes type, Pass pass, int64_t outputs) {
  // No wider than a cache line, which is what a step prefetches.
  constexpr int kVectors = kRows == 1 && bits_of(Codes{}) == 4 ? 8 : 4;
  const Coder coder = shared;
  int64_t n = 0;
  for (; n + kVectors * kLanes <= outputs; n += kVectors * kLanes) {
    accumulate_strip<kRows, kVectors, kHasZeroPoint>(coder, type, pass, n);
  }
  for (; n < outputs; n += kLanes) accumulate_strip<kRows, 1, kHasZeroPoint>(coder, type, pass, n);
}

// How many rows of `length` weights, from the one that begins at `start`, have the same parameters.
int64_t rows_alike(const Parameter& parameter, int64_t start, int64_t length) {
  if (parameter.values.size <= 1) return INT64_MAX;
  const Position position = locate(parameter.grouping, start);
  const Grouping::Axis last = last_axis(parameter.grouping);
  if (last.length == length) return position.rows_onwards;
  const int64_t run = min(last.block - position.column % last.block, last.length - position.column);
  return max<int64_t>(run / length, 1);
}

template <class Codes>
bool multiply(const Task& task, Codes type, Rows inputs) {
  const int64_t terms = task.job.shape.terms, outputs = task.job.shape.outputs;
  if (outputs % kLanes) return false;
  task.read_inputs(0, terms, inputs);
  const DequantizeJob& weights = task.job.weights;
  const Affine& affine = weights.affine;
  const Coder coder(weights.codes.format);
  AffineSpread spread(affine);
  for (int64_t k = 0, count; k < terms; k += count) {
    const int64_t start = task.weight_index(k, 0);
    count = min(kMostRowsInPass, terms - k);
    for (const Parameter* parameter : {&affine.scale, &affine.zero_point, &affine.tensor_scale}) {
      count = min(count, rows_alike(*parameter, start - task.panel.outputs.begin, outputs));
    }
    const AffineView view = spread.at(start, task.outputs);
    for_each_few_rows(task.rows, [&](int64_t m, auto rows) {
      const Pass pass = {address_of(weights.codes, start),
                         outputs * bits_of(type) / 8,
                         count,
                         view,
                         inputs.from(m, k),
                         task.sums.from(m, 0)};
      if constexpr (is_integer(Codes{}) || is_interleaved(Codes{})) {
        if (view.zero_point) return accumulate<rows, true>(coder, type, pass, task.outputs);
      }
      accumulate<rows, false>(coder, type, pass, task.outputs);
    });
  }
  return true;
}

}  // namespace strips
}  // namespace

bool multiply_few_rows(const Task& task) {
  const Rows inputs = {task.scratch, Rows::stride_for(task.job.shape.terms)};
  // Not the room that this panel leaves, which depends on the number of threads.
  constexpr int64_t kRoom = kScratchFloats - kFewRows * Task::sums_stride(kWidePanel);
  if (task.rows > kFewRows || task.rows * inputs.stride > kRoom) return false;

  const auto multiply = [&](auto type) {
    return task.job.shape.sums_rows ? strips::multiply(task, type, inputs)
                                    : dots::multiply(task, type, inputs);
  };
  const Type type = task.job.weights.codes.format.type;
  if (is_looked_up(type)) return if_hot<kCodebook4>(kCodebook4, multiply);
  if constexpr (!is_looked_up(kS4)) {
    if (if_hot<kS4, kU4>(type, multiply)) return true;
  }
  return if_hot<kS8, kU8, kF8>(type, multiply);
}

}  // namespace jaxquant::JQ_BUILD
