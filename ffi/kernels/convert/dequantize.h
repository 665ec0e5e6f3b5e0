#pragma once

#include "kernels/convert/broadcast.h"

namespace jaxquant::JQ_BUILD {

// Dequantizes one piece after another, keeping the parameters that they share.
class Dequantizer {
 public:
  explicit Dequantizer(const DequantizeJob& job)
      : job_(job),
        source_(job.codes.format),
        target_(job.output.format),
        affine_(job.affine),
        bias_(job.bias) {}

  // Up to kTile elements, within one row if rows are padded.
  void run(int64_t start, int64_t count, uint8_t* output);

  int64_t best_tile() const { return min(affine_.best_tile(), bias_.best_tile()); }

 private:
  void run(const uint8_t* codes, Type from, int64_t start, int64_t count, uint8_t* output);

  template <bool kHasBias, class Source>
  JQ_NOINLINE bool loop(Source source, AffineView affine, View bias, Vectors run) const;

  const DequantizeJob& job_;
  Coder source_, target_;
  AffineBroadcaster affine_;
  Broadcaster bias_;
};

}  // namespace jaxquant::JQ_BUILD
