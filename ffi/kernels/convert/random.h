// The random bits of stochastic rounding, a tile at a time.
#pragma once

#include "kernels/loops.h"

namespace jaxquant::JQ_BUILD {

class RandomBits {
 public:
  explicit RandomBits(const RandomSource& source) : source_(source) {}

  // A word for each of up to kTile elements, readable in whole vectors. Null without a source.
  const uint32_t* at(int64_t start, int64_t count);

  // How many vectors are generated side by side, to hide the latency of the rounds.
  static constexpr int kInterleaved = kRegisters / 4;

 private:
  RandomSource source_;
  alignas(F32) uint32_t words_[kTile + kInterleaved * kLanes];
};

JQ_INLINE U32 random_for(Rounding mode, const uint32_t* words, int64_t i) {
  return mode == Rounding::kStochastic ? load<U32>(words + i) : U32{};
}

}  // namespace jaxquant::JQ_BUILD
