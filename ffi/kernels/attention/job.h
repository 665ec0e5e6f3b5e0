// What the handler asks of the attention kernel. Like jobs.h, this holds plain data, and only
// functions with internal linkage.
//
// A *head* is one matrix of keys with its values. Its *rows* are all the queries that attend to it:
// each position of each query head in its group. A *panel* is up to 64 rows of one head, and a
// *tile* is 64 positions of its keys or values.
#pragma once

#include "kernels/jobs.h"

namespace jaxquant {

constexpr int64_t kPanelRows = 64;
constexpr int64_t kTilePositions = 64;  // So one word says which of them a row may see.

// A bias this low hides its position, as a mask does: a dot product that could make up for it has
// no fractional bits left. A row with no score above kFaintScore is computed again with nothing
// hidden, since then the hidden positions may carry weight. Beside any other, a fill has none.
constexpr float kHidingBias = -0x1p24f, kFaintScore = -0x1p12f, kHighestFill = -0x1p13f;

// Where one head or row lies in each array: in bytes for codes, and otherwise in elements.
struct Offsets {
  enum Name {
    kKeyCodes,
    kKeyParameters,
    kKeyIndex,
    kValueCodes,
    kValueParameters,
    kValueIndex,
    kQuery,  // From here on, the rows of a head may differ.
    kOutput,
    kResidual,
    kBias,
    kMask,
    kQueryLength,
    kKeyLength,
    kQueryPosition,
    kCount
  };
  int64_t of[kCount];
};

// Axes that are walked as one, the innermost first.
struct LoopNest {
  int rank;
  int64_t size;
  struct Axis {
    int64_t length;
    Offsets strides;
  } axes[kMaxAxes];
};

constexpr int kMaxIndexedAxes = 4;

// Keys or values. A *line* is one position's depth, or the reverse if `is_transposed`.
struct Cache {
  Stream codes, scale, zero_point;  // Floats have no scale.
  bool has_offset;                  // Whether `zero_point` is added after scaling instead.
  bool is_transposed;
  int64_t depth, line_bytes;
  int64_t column_bytes;  // 0 if a line is contiguous.
  // Both parameters move on by `stride` after each `block` lines, or codes of a line.
  struct Step {
    int64_t block, stride;
  } across_lines, along_line;
  // Axes of which `index` selects one entry, such as the layers of a stacked cache.
  const int32_t* index;
  int indexed_count;
  struct IndexedAxis {
    int64_t length, code_stride, parameter_stride;
  } indexed[kMaxIndexedAxes];
};

struct AttentionJob {
  LoopNest heads, rows;
  int64_t positions;
  Cache keys, values;
  Stream query, output;
  int64_t query_stride, output_stride;  // Along the depth.
  // Any of these may be null.
  float* residual;
  const float* bias;
  const uint8_t* mask;
  const int32_t *query_lengths, *key_lengths;
  int64_t bias_stride, mask_stride;  // Along the positions.

  int64_t left, right;  // The query at t sees the positions from t - left to t + right.
  float scale, soft_cap, fill;

  // Positions outside `span` are hidden from every row. If it is cut into several parts, each
  // leaves its sums in `partials`, for `merge`.
  Range span;
  int64_t part_length, parts;
  float* partials;
};

static inline int64_t panels_per_head(const AttentionJob& job) {
  return (job.rows.size + kPanelRows - 1) / kPanelRows;
}

// Fewer rows than fill the widest vector are multiplied another way, which is bound by memory.
static inline bool has_few_rows(const AttentionJob& job) { return job.rows.size < 16; }

struct AttentionKernels {
  // The bytes of `partials` for one part of one panel, and of scratch for that many panels.
  int64_t (*partial_bytes)(const AttentionJob&);
  int64_t (*scratch_bytes)(const AttentionJob&, int64_t panels);
  // From the first position that any row sees to the last.
  Range (*visible_span)(const AttentionJob&);
  // Both return how many tiles of keys they read. Memory is aligned to 64 bytes.
  int64_t (*attend)(const AttentionJob&, Range panels, int64_t part, uint8_t* scratch);
  int64_t (*merge)(const AttentionJob&, int64_t panel, uint8_t* scratch);
};

}  // namespace jaxquant
