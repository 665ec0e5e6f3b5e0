// Reads keys or values of any format as float32, a tile at a time.
#pragma once

#include "kernels/attention/job.h"
#include "kernels/attention/microkernels.h"
#include "kernels/formats/codec.h"

namespace jaxquant::JQ_BUILD {

// Tiles are trimmed, and lines padded, to multiples of this: whole vectors and whole bytes.
constexpr int64_t kGranule = 16;
constexpr int64_t padded(int64_t count) { return ceil_to(count, kGranule); }

// One head's keys or values.
struct Head {
  const uint8_t* codes;
  int64_t parameters;
};

// An index out of range is clamped, as by `lax.dynamic_slice`.
JQ_INLINE Head head_at(const Cache& cache, int64_t codes, int64_t parameters, int64_t index) {
  for (int i = 0; i < cache.indexed_count; ++i) {
    const Cache::IndexedAxis& axis = cache.indexed[i];
    const auto entry = clamp<int64_t>(cache.index[index + i], 0, axis.length - 1);
    codes += entry * axis.code_stride, parameters += entry * axis.parameter_stride;
  }
  return {cache.codes.data + codes, parameters};
}

class TileReader {
 public:
  static int64_t tile_floats(const Cache& cache) { return kTilePositions * padded(cache.depth); }
  static int64_t scratch_floats(const Cache& cache) { return 4 * tile_floats(cache); }

  TileReader(const Cache& cache, float* scratch);

  // `positions` lie within a tile, and begin at a multiple of kGranule. Reading them prefetches the
  // next tile if `looks_ahead`.
  void open(Head head, Range positions, bool looks_ahead);

  int64_t lines() const { return length_of(lines_); }
  int64_t columns() const { return length_of(columns_); }

  // The open lines, with zeros up to whole vectors. They last until the next call.
  Rows decode();

  // The product of a few rows with the open tile, over its lines or over its columns. The common
  // formats are decoded in registers, unless the tile is `decoded` already.
  void multiply_few(Rows left, int64_t rows, bool over_lines, Rows result, bool accumulates,
                    const Rows* decoded);

 private:
  // Otherwise the lines are copied first, so that no read passes the end of the array.
  bool has_whole_vectors() const { return columns() % kWholeBytes == 0 && !cache_.column_bytes; }
  void gather(const Stream& parameter, const Coder& coder, int64_t offset, float* values);
  template <class CodeType>
  void decode_lines(CodeType type, const uint8_t* source, int64_t stride);

  const Cache& cache_;
  const Coder code_coder_, scale_coder_, zero_coder_;
  float *const decoded_, *const scales_, *const zero_points_;
  uint8_t* const padded_codes_;

  const uint8_t* codes_ = nullptr;
  int64_t ahead_ = 0;  // In bytes.
  Range lines_ = {}, columns_ = {};
  // The gathered parameters have a row for each block of lines, with an entry for each `run_`
  // codes.
  int64_t run_ = 0, entries_ = 0;
};

}  // namespace jaxquant::JQ_BUILD
