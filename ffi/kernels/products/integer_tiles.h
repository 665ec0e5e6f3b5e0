// Integer weights and their parameters, rearranged for dot-product instructions: a lane for each
// output, holding four of its terms. Outputs come in strips that fill the accumulators.
#pragma once

#include "kernels/formats/codec.h"

namespace jaxquant::JQ_BUILD {

constexpr int kStripVectors = kRegisters / 8;
constexpr int64_t kStrip = kStripVectors * kLanes;
// A tile is long in the direction in which the weights are stored.
constexpr int64_t kLongSide = 512, kShortSide = 64;

// What is added to every code to give it the signedness that `dot4` takes.
JQ_INLINE int32_t weight_offset(Type type) {
  if (bits_of(type) == 4) return type == kS4 ? 8 : 0;
  return type == kS8 ? (kDotTakesUnsigned ? 128 : 0) : (kDotTakesUnsigned ? 0 : -128);
}

// Splitting a word of nibbles gives its even terms and then its odd ones. Inputs are put in the
// same order.
JQ_INLINE bool has_even_terms_first(const IntegerMatmulJob& job) {
  return !job.shape.sums_rows && bits_of(job.weights.format.type) == 4;
}

// Reads that may run past a row, where the result does not count, but never past the buffer.
class Fenced {
 public:
  // Each read prefetches what lies `ahead` bytes on.
  Fenced(const uint8_t* data, int64_t bytes, int64_t ahead)
      : data_(data), bytes_(bytes), ahead_(ahead) {}

  template <class Read>
  JQ_INLINE auto read(int64_t offset, Read read) const {
    constexpr int64_t kBytes = sizeof(F32);
    prefetch(data_, offset + ahead_);
    if (__builtin_expect(offset + kBytes <= bytes_, true)) return read(data_ + offset);
    uint8_t padded[kBytes] = {};
    if (offset < bytes_) std::memcpy(padded, data_ + offset, bytes_ - offset);
    return read(padded);
  }

 private:
  const uint8_t* data_;
  int64_t bytes_, ahead_;
};

// Lines of words, cut into strips that each lie in one piece.
struct Strips {
  uint32_t* words;
  int64_t lines;

  uint32_t* at(int64_t line, int64_t output) const {
    return words + (output / kStrip * lines + line) * kStrip + output % kStrip;
  }
};

struct TileShape {
  int64_t matrix;
  Range terms, outputs;
};

template <int kBits>
JQ_NOINLINE void pack_weights(const IntegerMatmulJob& job, TileShape shape, Strips tile) {
  const auto [all_terms, all_outputs, sums_rows] = job.shape;
  const int64_t rows = sums_rows ? all_terms : all_outputs,
                columns = sums_rows ? all_outputs : all_terms;
  const int64_t row_bytes = ceil_div(columns * kBits, 8);
  const Fenced codes(job.weights.data, job.weights.size / columns * row_bytes,
                     kShortSide * row_bytes);
  const auto offset_of = [&](int64_t row, int64_t column) {
    return (shape.matrix * rows + row) * row_bytes + column * kBits / 8;
  };
  const uint32_t flip = weight_offset(job.weights.format.type) == 0 ? 0
                        : kBits == 4                                ? 0x88888888
                                                                    : 0x80808080;
  const int64_t terms = shape.terms.end - shape.terms.begin;
  const int64_t outputs = ceil_to(shape.outputs.end - shape.outputs.begin, kStrip);
  constexpr int64_t kCodesInWord = 32 / kBits;

  if (sums_rows) {
    for (int64_t k = 0; k < ceil_to(terms, 8); k += 4) {
      const int64_t first = offset_of(shape.terms.begin + k, shape.outputs.begin);
      for (int64_t n = 0; n < outputs; n += kLanes * 8 / kBits) {
        U32 words = splat(flip);
        JQ_UNROLL for (int i = 0; i < 4; ++i) {
          words ^= U32(codes.read(first + i * row_bytes + n * kBits / 8,
                                  [](const uint8_t* p) { return load_codes(kU8, p, 0); }))
                   << 8 * i;
        }
        if constexpr (kBits == 4) {
          U32 odd_outputs = words >> 4;
          zip(words, odd_outputs);
          store(tile.at(k / 4, n + kLanes), odd_outputs & 0x0f0f0f0f);
          words &= 0x0f0f0f0f;
        }
        store(tile.at(k / 4, n), words);
      }
    }
    return;
  }
  for (int64_t n = 0; n < outputs; n += kLanes) {
    for (int64_t k = 0; k < terms; k += kLanes * kCodesInWord) {
      const int64_t first = offset_of(shape.outputs.begin + n, shape.terms.begin + k);
      U32 words[kLanes];
      JQ_UNROLL for (int i = 0; i < kLanes; ++i) words[i] =
          codes.read(first + i * row_bytes, [](const uint8_t* p) { return load<U32>(p); }) ^ flip;
      interleave(words);
      uint32_t* line = tile.at(k / 4, n);
      JQ_UNROLL for (int i = 0; i < kLanes; ++i) {
        if constexpr (kBits == 4) {
          store(line + 2 * i * kStrip, words[i] & 0x0f0f0f0f);
          store(line + (2 * i + 1) * kStrip, words[i] >> 4 & 0x0f0f0f0f);
        } else {
          store(line + i * kStrip, words[i]);
        }
      }
    }
  }
}

// A line for each of the blocks in `shape.terms`: float32 scales as they are, integers as int32.
template <class Stored>
JQ_NOINLINE bool pack_parameter(const IntegerMatmulJob& job, const Stream& parameter, Stored type,
                                TileShape shape, Strips tile) {
  const int width = bits_of(type) / 8;
  const int64_t ahead = job.shape.sums_rows ? ceil_div(kShortSide, job.block) * job.shape.outputs
                                            : kShortSide * job.blocks;
  const Fenced values(parameter.data, parameter.size * width, ahead * width);
  const auto read = [&](int64_t index) JQ_INLINE_LAMBDA {
    return values.read(index * width, [&](const uint8_t* p) { return load_codes(type, p, 0); });
  };
  const int64_t first = shape.terms.begin / job.block,
                blocks = (shape.terms.end - 1) / job.block - first + 1;
  const int64_t matrix = shape.matrix * job.blocks * job.shape.outputs;
  const int64_t outputs = ceil_to(shape.outputs.end - shape.outputs.begin, kStrip);

  if (job.shape.sums_rows || job.blocks == 1) {
    for (int64_t block = 0; block < blocks; ++block) {
      const int64_t start = matrix + (first + block) * job.shape.outputs + shape.outputs.begin;
      for (int64_t n = 0; n < outputs; n += kLanes) store(tile.at(block, n), read(start + n));
    }
    return true;
  }
  for (int64_t n = 0; n < outputs; n += kLanes) {
    for (int64_t block = 0; block < blocks; block += kLanes) {
      I32 lines[kLanes];
      JQ_UNROLL for (int i = 0; i < kLanes; ++i) lines[i] =
          read(matrix + (shape.outputs.begin + n + i) * job.blocks + first + block);
      interleave(lines);
      JQ_UNROLL for (int i = 0; i < kLanes; ++i) store(tile.at(block + i, n), lines[i]);
    }
  }
  return true;
}

}  // namespace jaxquant::JQ_BUILD
