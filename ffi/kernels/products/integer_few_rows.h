// A row of int8 inputs times 4-bit weights in blocks, as in decoding a token. With one use for
// each weight, it goes from memory to a register without a tile in between.
#pragma once

#include "kernels/products/integer_tiles.h"

namespace jaxquant::JQ_BUILD {

constexpr int64_t kNibbles = 8 * kLanes;  // In a vector.

inline bool suits_row_by_row(const IntegerMatmulJob& job, const Panel& panel) {
  const auto [terms, outputs, sums_rows] = job.shape;
  return panel.rows.end - panel.rows.begin <= 3 && job.input.format.type == kS8 &&
         bits_of(job.weights.format.type) == 4 && !job.input_zero_point.data &&
         !job.zero_point.data && job.blocks > 1 && (job.block & (job.block - 1)) == 0 &&
         terms % job.block == 0 && terms <= kScratchFloats &&
         (sums_rows ? outputs : terms) % kNibbles == 0;
}

class RowProduct {
 public:
  RowProduct(const IntegerMatmulJob& job, const Panel& panel, int64_t row)
      : job_(job),
        outputs_(panel.outputs),
        codes_(address_of(job.weights, panel.matrix * job.shape.terms * job.shape.outputs)),
        first_scale_(panel.matrix * job.blocks * job.shape.outputs),
        inputs_(job.prepared + row * job.prepared_stride),
        running_sums_(job.running_sums + row * job.sums_stride),
        input_scales_(reinterpret_cast<const float*>(job.input_scale.data) + row * job.blocks),
        results_(reinterpret_cast<float*>(job.output.data) + row * job.shape.outputs),
        offset_(weight_offset(job.weights.format.type)) {}

  // Weights stored (out, in). A lane sums eight terms, and takes the scales of their block.
  JQ_NOINLINE void along_terms(float* scratch) const {
    struct Inputs {
      U32 even, odd, correction;
      F32 scale;
    };
    const int64_t vectors = job_.shape.terms / kNibbles, blocks = job_.blocks;
    const int shift = __builtin_ctzll(job_.block);
    auto* inputs = reinterpret_cast<Inputs*>(scratch);
    for (int64_t i = 0; i < vectors * kLanes; ++i) {
      Inputs& x = inputs[i / kLanes];
      x.even[i % kLanes] = load<uint32_t>(inputs_ + 8 * i);
      x.odd[i % kLanes] = load<uint32_t>(inputs_ + 8 * i + 4);
      x.correction[i % kLanes] = correction(8 * i, 8 * i + 8);
      x.scale[i % kLanes] = input_scales_[8 * i >> shift];
    }

    const int64_t row_bytes = job_.shape.terms / 2;
    const I32 block_of_lane = lane_numbers() * 8 >> shift;
    const uint32_t flip = offset_ * 0x11111111;
    const Fenced scales(job_.scale.data, job_.scale.size * 4, kStreamAhead / 4);
    for (int64_t n = outputs_.begin; n < outputs_.end; ++n) {
      const uint8_t* row = codes_ + n * row_bytes;
      const int64_t first_scale = first_scale_ + n * blocks;
      F32 total = {};
      for (int64_t i = 0; i < vectors; ++i) {
        prefetch(row, kStreamAhead + i * sizeof(U32));
        const U32 codes = load<U32>(row + i * sizeof(U32)) ^ flip;
        U32 sum = dot4<true>(inputs[i].correction, codes & 0x0f0f0f0f, inputs[i].even);
        sum = dot4<true>(sum, codes >> 4 & 0x0f0f0f0f, inputs[i].odd);
        const F32 nearby = scales.read(4 * (first_scale + (i * kNibbles >> shift)),
                                       [](const uint8_t* p) { return load<F32>(p); });
        const F32 scale = permute(nearby, block_of_lane) * inputs[i].scale;
        total = multiply_add(to_float(I32(sum)), scale, total);
      }
      results_[n] = reduce_add(total);
    }
  }

  // Weights stored (in, out). A lane sums the terms of one output.
  JQ_NOINLINE void along_outputs() const {
    const int64_t outputs = job_.shape.outputs, row_bytes = outputs / 2;
    // More rows than this evict each other when their length is a power of two.
    const int64_t pass = min<int64_t>(job_.block, 32);
    const uint32_t flip = offset_ * 0x11111111;
    std::memset(results_ + outputs_.begin, 0, (outputs_.end - outputs_.begin) * sizeof(float));
    for (int64_t first = 0; first < job_.shape.terms; first += pass) {
      const int64_t block = first / job_.block;
      const auto* scales =
          reinterpret_cast<const float*>(job_.scale.data) + first_scale_ + block * outputs;
      for (int64_t n = outputs_.begin; n < outputs_.end; n += kNibbles) {
        U32 sums[8];  // Lane l of sums[i] is output 8 l + i.
        JQ_UNROLL for (U32& sum : sums) sum = splat(correction(first, first + pass));
        for (int64_t k = first; k < first + pass; k += 4) {
          U32 words[4];
          JQ_UNROLL for (int i = 0; i < 4; ++i) {
            const uint8_t* codes = codes_ + (k + i) * row_bytes + n / 2;
            prefetch(codes, pass * row_bytes);
            words[i] = load<U32>(codes) ^ flip;
          }
          transpose_bytes(words);
          const U32 x = splat(load<uint32_t>(inputs_ + k));
          JQ_UNROLL for (int i = 0; i < 8; ++i) {
            sums[i] = dot4<true>(sums[i], words[i / 2] >> i % 2 * 4 & 0x0f0f0f0f, x);
          }
        }
        interleave(sums);
        JQ_UNROLL for (int i = 0; i < 8; ++i) {
          const int64_t at = n + i * kLanes;
          prefetch(scales + at, outputs * sizeof(float));
          const F32 scale = load<F32>(scales + at) * input_scales_[block];
          store(results_ + at,
                multiply_add(to_float(I32(sums[i])), scale, load<F32>(results_ + at)));
        }
      }
    }
  }

 private:
  // What the weights' offset adds to the sum over these terms, negated.
  JQ_INLINE uint32_t correction(int64_t begin, int64_t end) const {
    return offset_ * (running_sums_[begin / 8] - running_sums_[end / 8]);
  }

  // In each lane, byte j of words[i] and byte i of words[j] change places.
  static JQ_INLINE void transpose_bytes(U32 (&words)[4]) {
    const auto exchange = [](U32& a, U32& b, int bits, uint32_t low) JQ_INLINE_LAMBDA {
      const U32 first = (a & low) | (b << bits & ~low);
      b = (a >> bits & low) | (b & ~low);
      a = first;
    };
    exchange(words[0], words[1], 8, 0x00ff00ff);
    exchange(words[2], words[3], 8, 0x00ff00ff);
    exchange(words[0], words[2], 16, 0x0000ffff);
    exchange(words[1], words[3], 16, 0x0000ffff);
  }

  const IntegerMatmulJob& job_;
  Range outputs_;
  const uint8_t* codes_;
  int64_t first_scale_;
  const int8_t* inputs_;
  const uint32_t* running_sums_;
  const float* input_scales_;
  float* results_;
  uint32_t offset_;
};

}  // namespace jaxquant::JQ_BUILD
