// What becomes of a convolution's results while they are in the cache. Like jobs.h, this holds
// plain data.
#pragma once

#include "kernels/jobs.h"

namespace jaxquant {

struct EpilogueJob {
  float* results;
  int64_t n;              // The results of one pixel.
  const float* terms;     // A shift, a gain and a bias for each of those.
  const float* residual;  // Null for none.
  bool rectifies;
  // If this is not null, the results are also quantized to bytes, by dividing and to nearest even.
  uint8_t* codes;
  Format format;
  float scale, zero_point;
};

// Finishes some `outputs` of neighbouring `pixels`. Returns whether it quantized NaN or inf.
using EpilogueKernel = bool(const EpilogueJob&, Range pixels, Range outputs);

}  // namespace jaxquant
