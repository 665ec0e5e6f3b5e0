// Products with so few input rows that decoding the weights is most of the work. Codes go from
// memory to a register and are used once, and a scale is applied to its block's sum.

#include <initializer_list>

#include "kernels/matmul.h"

namespace jaxquant::JQ_BUILD {
namespace {

constexpr int64_t kMostTerms = 1 << 15;
static_assert(kFewRows *
                  (Rows::stride_for(kWidePanel + 4 * kLanes) + Rows::stride_for(kMostTerms)) <=
              kScratchFloats);

// Sixteen nibbles load fastest as two interleaved halves. It is cheaper to reorder the inputs or
// the sums once, than to put every vector of weights in order.
constexpr bool is_interleaved(Type type) { return kLanes == 16 && bits_of(type) == 4; }
constexpr int interleaved_lane(int i) { return i / 2 + i % 2 * (kLanes / 2); }
constexpr int ordered_lane(int i) { return i % (kLanes / 2) * 2 + i / (kLanes / 2); }

JQ_INLINE F32 read_levels(const Coder& coder, Type type, const uint8_t* row, int64_t i) {
  if (!is_interleaved(type)) return coder.read(type, row, i);
  const auto words = U32(load<uint64_t>(row + (i >> 1)) - U64{});
  return look_up(coder.table(), I32(words >> U32(lane_numbers() / 2 * 4)));
}

// Weights stored (out, in), with blocks of whole vectors along the terms.
namespace dots {

constexpr int kOutputs = 4;

struct WeightRows {
  const uint8_t* codes[kOutputs];
  const float *scales[kOutputs], *zero_points[kOutputs];
};

template <int kRows, bool kHasZeroPoint, class Codes, class Block>
JQ_NOINLINE bool accumulate(const Coder& shared, Codes type, Block block, const WeightRows& w,
                            Rows inputs, int64_t terms, Rows sums) {
  const Coder coder = shared;
  F32 total[kRows][kOutputs] = {};
  for (int64_t first = 0, group = 0; first < terms; first += block, ++group) {
    F32 partial[kRows][kOutputs];
    const auto step = [&](int64_t k, bool is_first) JQ_INLINE_LAMBDA {
      JQ_UNROLL for (int n = 0; n < kOutputs; ++n) {
        F32 level = read_levels(coder, type, w.codes[n], k);
        if (kHasZeroPoint) level -= w.zero_points[n][group];
        JQ_UNROLL for (int m = 0; m < kRows; ++m) {
          const F32 x = load<F32>(inputs[m] + k);
          partial[m][n] = is_first ? x * level : multiply_add(x, level, partial[m][n]);
        }
      }
    };
    step(first, true);
    for (int64_t k = kLanes; k < block; k += kLanes) step(first + k, false);
    JQ_UNROLL for (int n = 0; n < kOutputs; ++n) {
      JQ_UNROLL for (int m = 0; m < kRows; ++m) total[m][n] =
          multiply_add(partial[m][n], splat(w.scales[n][group]), total[m][n]);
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
      : spread_(parameter), parameter_(parameter), groups_(terms / block), block_(block) {}

  void point_at(const Task& task, int64_t first, const float* (&rows)[kOutputs]) {
    if (!parameter_.values.data) return;
    const int64_t count = min<int64_t>(kOutputs, task.outputs - first);
    const bool is_one = parameter_.values.size == 1;
    const int64_t start = is_one ? 0 : task.weight_index(0, first) / block_,
                  stride = is_one ? 0 : groups_;
    const float* values = spread_.groups(start, is_one ? 1 : count * groups_, false);
    for (int n = 0; n < kOutputs; ++n) rows[n] = values + min<int64_t>(n, count - 1) * stride;
  }

 private:
  Spread spread_;
  const Parameter& parameter_;
  int64_t groups_, block_;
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

template <int kRows, class Codes>
bool multiply(const Task& task, Codes type, Rows inputs) {
  const int64_t terms = task.job.shape.terms, block = regular_block(task.job);
  if (block == 0) return false;
  task.read_inputs(0, terms, inputs);
  if (is_interleaved(type)) {
    for (int m = 0; m < kRows; ++m) {
      for (float* x = inputs[m]; x < inputs[m] + terms; x += kLanes)
        store(x, shuffle<interleaved_lane>(load<F32>(x), F32{}));
    }
  }

  const DequantizeJob& weights = task.job.weights;
  const Coder coder(weights.codes.format);
  Blocked scales(weights.affine.scale, terms, block),
      zero_points(weights.affine.zero_point, terms, block);
  const float* tensor_scale =
      reinterpret_cast<const float*>(weights.affine.tensor_scale.values.data);
  for (int64_t first = 0; first < task.outputs; first += kOutputs) {
    WeightRows w = {};
    for (int n = 0; n < kOutputs; ++n)
      w.codes[n] =
          address_of(weights.codes, task.weight_index(0, min(first + n, task.outputs - 1)));
    scales.point_at(task, first, w.scales);
    zero_points.point_at(task, first, w.zero_points);
    const Rows sums = task.sums.from(0, first);
    const auto without_zero_point = [&](auto length) {
      return accumulate<kRows, false>(coder, type, length, w, inputs, terms, sums);
    };
    if (w.zero_points[0]) {
      accumulate<kRows, true>(coder, type, block, w, inputs, terms, sums);
    } else if (kRows > 1 || !if_hot<int64_t{16}, int64_t{32}>(block, without_zero_point)) {
      without_zero_point(block);
    }
    for (int m = 0; tensor_scale && m < kRows; ++m) {
      for (int n = 0; n < kOutputs; ++n) sums[m][n] *= *tensor_scale;
    }
  }
  return true;
}

}  // namespace dots

// Weights stored (in, out). A pass takes some rows that share their parameters.
namespace strips {

// More rows than this are too many streams for the prefetcher.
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
    // The same strip of the next pass. An address past the weights does no harm here.
    __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(row) + pass.terms * pass.row_bytes),
                       0, 2);
    JQ_UNROLL for (int v = 0; v < kVectors; ++v) {
      F32 level = read_levels(coder, type, row, v * kLanes);
      if (kHasZeroPoint) level -= zero_point[v];
      JQ_UNROLL for (int m = 0; m < kRows; ++m) partial[m][v] =
          multiply_add(splat(pass.inputs[m][k]), level, partial[m][v]);
    }
  }
  JQ_UNROLL for (int v = 0; v < kVectors; ++v) {
    const F32 scale = pass.affine.full_scale(n + v * kLanes);
    JQ_UNROLL for (int m = 0; m < kRows; ++m) {
      const F32 sum =
          is_interleaved(type) ? shuffle<ordered_lane>(partial[m][v], F32{}) : partial[m][v];
      float* total = pass.sums[m] + n + v * kLanes;
      store(total, multiply_add(sum, scale, load<F32>(total)));
    }
  }
}

template <int kRows, bool kHasZeroPoint, class Codes>
JQ_NOINLINE void accumulate(const Coder& shared, Codes type, Pass pass, int64_t outputs) {
  constexpr int kVectors = kRows == 1 ? 8 : kRegisters / 8;
  const Coder coder = shared;
  int64_t n = 0;
  for (; n + kVectors * kLanes <= outputs; n += kVectors * kLanes)
    accumulate_strip<kRows, kVectors, kHasZeroPoint>(coder, type, pass, n);
  for (; n < outputs; n += kLanes) accumulate_strip<kRows, 1, kHasZeroPoint>(coder, type, pass, n);
}

// How many rows of `length` weights, from the one that begins at `start`, have the same parameters.
int64_t rows_alike(const Parameter& parameter, int64_t start, int64_t length) {
  if (parameter.values.size <= 1) return INT64_MAX;
  const Position position = locate(parameter.grouping, start);
  const Grouping::Axis last = last_axis(parameter.grouping);
  if (last.length == length) return position.rows_onwards;
  return max<int64_t>(
      min(last.block - position.column % last.block, last.length - position.column) / length, 1);
}

template <int kRows, class Codes>
bool multiply(const Task& task, Codes type, Rows inputs) {
  const auto [terms, outputs, sums_rows] = task.job.shape;
  if (outputs % kLanes) return false;
  task.read_inputs(0, terms, inputs);
  const DequantizeJob& weights = task.job.weights;
  const Coder coder(weights.codes.format);
  AffineSpread affine(weights.affine);
  for (int64_t k = 0, count; k < terms; k += count) {
    const int64_t start = task.weight_index(k, 0);
    count = min(kMostRowsInPass, terms - k);
    for (const Parameter* parameter :
         {&weights.affine.scale, &weights.affine.zero_point, &weights.affine.tensor_scale}) {
      count = min(count, rows_alike(*parameter, start - task.panel.outputs.begin, outputs));
    }
    const Pass pass = {address_of(weights.codes, start), outputs * bits_of(type) / 8, count,
                       affine.at(start, task.outputs),   inputs.from(0, k),           task.sums};
    if (pass.affine.zero_point) {
      accumulate<kRows, true>(coder, type, pass, task.outputs);
    } else {
      accumulate<kRows, false>(coder, type, pass, task.outputs);
    }
  }
  return true;
}

}  // namespace strips
}  // namespace

bool multiply_few_rows(const Task& task) {
  if (task.job.shape.terms > kMostTerms) return false;
  const Rows inputs = {task.scratch, Rows::stride_for(task.job.shape.terms)};
  const auto multiply = [&](auto type) {
    bool done = false;
    with_count<kFewRows>(task.rows, [&](auto rows) {
      done = task.job.shape.sums_rows ? strips::multiply<rows>(task, type, inputs)
                                      : dots::multiply<rows>(task, type, inputs);
    });
    return done;
  };
  // All 4-bit types have a table, but only on the widest vectors does it beat converting integers.
  const Type type = task.job.weights.codes.format.type;
  if (bits_of(type) == 4 && (kLanes == 16 || !is_integer(type)))
    return if_hot<kCodebook4>(kCodebook4, multiply);
  if constexpr (kLanes < 16) {
    if (if_hot<kS4, kU4>(type, multiply)) return true;
  }
  return if_hot<kS8, kU8, kF8>(type, multiply);
}

}  // namespace jaxquant::JQ_BUILD
