// What the handlers ask of the product kernels: (M x K) inputs times (K x N) weights. Like jobs.h,
// this holds plain data, and only functions with internal linkage.
#pragma once

#include "kernels/jobs.h"

namespace jaxquant {

constexpr int kMaxVectorBytes = 64;  // In bytes.

constexpr int kMaxRead = 2 * kMaxVectorBytes;

// A buffer from any byte of which two vectors can be read. Near the end, a padded copy serves.
struct Padded {
  const uint8_t* data;
  int64_t tail_begin;
  uint8_t tail[2 * kMaxRead];
};

static inline const uint8_t* readable_at(const Padded& buffer, int64_t byte) {
  if (__builtin_expect(byte < buffer.tail_begin, true)) return buffer.data + byte;
  return buffer.tail + (byte - buffer.tail_begin);
}

// From a flat index over some of the weights' axes to an offset in a buffer.
struct IndexMap {
  int rank;  // At least 1.
  struct Axis {
    int64_t length, block, stride;  // The offset grows by `stride` after each `block` indices.
  } axes[kMaxAxes];                 // The innermost first.
};

static inline int64_t offset_of(const IndexMap& map, int64_t index) {
  int64_t offset = 0;
  for (int i = 0; i < map.rank; ++i) {
    const auto [length, block, stride] = map.axes[i];
    const bool is_outermost = i + 1 == map.rank;
    const int64_t here = is_outermost ? index : index % length;
    if (stride) offset += (block == 1 ? here : quotient(here, block)) * stride;
    if (!is_outermost) index /= length;
  }
  return offset;
}

// A weight's parameter is the element at the sum of three offsets.
struct WeightParameter {
  Format format;  // Absent if there is no such parameter.
  Padded values;
  IndexMap matrices, rows, columns;
  // With two levels, the values are rows of packed integers. Each run of 2^`run_shift` along a row,
  // or down a column, is multiplied by one of the `factors`. A run is at least 8 long.
  Format factor_format;  // Absent if there is one level.
  Padded factors;
  int run_shift;
  int64_t row_length;     // Rows that are whole runs count as one.
  int64_t column_length;  // 0 if the runs lie along the rows.
};

static inline bool is_present(const WeightParameter& parameter) {
  return codec_of(parameter.format.type) != Codec::kAbsent;
}

// A batch of matrices. The codes of a row are neighbours in memory.
struct Weights {
  Format format;
  Padded codes;
  IndexMap matrices;  // In bytes, like `row_stride`.
  int64_t rows, columns, row_stride;
  bool is_kn;  // Whether they are stored (K, N), and not (N, K).
  WeightParameter scale, zero_point, offset, tensor_scale;  // Not both a zero point and an offset.
  int64_t row_block, column_block;  // Within such a tile no parameter changes.
  int64_t k_block;                  // The one of those two that runs along K.
  // For integer products of codes that are no integers: code i stands for levels[i] * unit.
  int8_t levels[16];
  float unit;
};

// Floats, or codes with a scale and a zero point for each block of each row. Those of a binary
// product are packed bits.
struct Inputs {
  Format format;
  Padded values;
  const float* scales;         // Null for floats, and for int32 sums.
  const int32_t* zero_points;  // Null for 0.
  bool are_rectified;  // Whether they are known to be int8 codes from 0 up, as after a ReLU.
  int64_t block;
  Formula formula;  // By which an integer product quantizes floats.
  // If this is not null, `values` are images, and each row is some of their pixels, or -1 for
  // padding. In a depthwise convolution those are K, and output n takes their channel n.
  const int64_t* pixels;
  int64_t channels;
};

enum class Loop {
  kPanels,         // Unpacks a panel of weights into the cache, and uses it for many rows.
  kStreamRows,     // A matrix-vector product: (N, K) weights go straight to registers.
  kStreamColumns,  // The same for (K, N).
  kDepthwise,      // Panels of weights, with inputs that are read in place.
  kWinograd,       // Gets 2 x 2 results of a 3 x 3 convolution at once, from 4 x 4 pixels.
  kBinary,         // Counts the bits that differ, in a stream for one row and otherwise in panels.
  kDirect,         // Deep panels of weights, for integer sums that no scale interrupts.
};

// The kernels' own choices. They depend on the shapes alone, and so does the order of every sum.
struct Schedule {
  Loop loop;
  int64_t segment;  // How much of K is summed in registers before a scale applies.
  int64_t kc;       // How much of K a micropanel holds, in whole segments.
  int64_t prepared_row_bytes;
  int64_t part;  // Threads share out parts of K of this length, in whole segments.
};

struct ProductJob {
  Inputs inputs;
  Weights weights;
  Stream output;
  // For Winograd: the four pixels of the output that each row gives, or -1 for those past an edge.
  const int64_t* result_pixels;
  int64_t m, n, k;  // `m` is for each matrix.
  int64_t first_matrix;
  Schedule schedule;
  // These rows of the inputs, counted across matrices, in the layout that the loop reads. There is
  // room for one row more.
  Range prepared_rows;
  uint8_t* prepared;
  // If the weights have offsets: for each prepared row, its sum over each of their blocks of K.
  float* block_sums;
  int64_t block_sums_stride;
  float* partial_totals;  // For each part of K, if there are several.
};

// One task's share of the result.
struct Task {
  int64_t matrix;
  Range rows, outputs;
};

constexpr int64_t kMicropanelWidth = 64, kBinaryPanelWidth = 2 * kMicropanelWidth;
constexpr int64_t kMaxStreamedOutputs = 256;  // In a task that streams rows.
constexpr int64_t kFewRows = 16, kMaxTaskRows = 256, kMaxTaskResults = 1 << 16;
constexpr int64_t kStaged = 1 << 15;  // The most parameters that are decoded at once.

// Each thread has one. The slack takes the ends of whole vectors.
struct alignas(kMaxVectorBytes) Scratch {
  static constexpr int64_t kSlack = 1 << 10;

  float totals[2][kMaxTaskResults + kSlack];
  uint32_t panel[1 << 15];
  float grids[3][kStaged + kSlack], lines[2][kStaged + kSlack];
};

struct ProductKernels {
  Schedule (*schedule)(const ProductJob&);
  void (*prepare)(const ProductJob&, Range rows);
  // If K has several parts, this comes first for each, and `multiply` adds them up.
  void (*sum_part)(const ProductJob&, const Task&, int64_t part, Scratch&);
  void (*multiply)(const ProductJob&, const Task&, Scratch&);
  // Whether Winograd supports these filters, and is faster. Null if it never does.
  bool (*supports_winograd)(const ProductJob&);
  // The same for reading a convolution's `pixels` in place.
  bool (*supports_pixels)(const ProductJob&);
};

}  // namespace jaxquant
