#include "kernels/products/epilogue.h"

#include "kernels/formats/integers.h"
#include "kernels/loops.h"

namespace jaxquant::JQ_BUILD {

bool apply_epilogue(const EpilogueJob& shared, Range pixels, Range outputs) {
  constexpr int64_t kPixelsAhead = 32;
  const EpilogueJob job = shared;
  const int64_t n = job.n;
  const IntegerRange range(job.format);
  F32 nan_unless_finite = {};
  for (int64_t first = pixels.begin * n; first < pixels.end * n; first += n) {
    const auto finish = [&](int64_t i, size_t count) JQ_INLINE_LAMBDA {
      const auto read = [&](const float* floats) JQ_INLINE_LAMBDA {
        F32 some = {};
        std::memcpy(&some, floats + i, count * sizeof(float));
        return some;
      };
      F32 y = multiply_add(read(job.results + first) + read(job.terms), read(job.terms + n),
                           read(job.terms + 2 * n));
      if (job.residual) {
        prefetch(job.residual, (first + i + kPixelsAhead * n) * sizeof(float));
        y += read(job.residual + first);
      }
      if (job.rectifies) y = y <= 0 ? F32{} : y;
      std::memcpy(job.results + first + i, &y, count * sizeof(float));
      if (!job.codes) return;
      prefetch(job.codes, first + i + kPixelsAhead * n);
      const Bytes bytes =
          narrow(to_int(range.clamped(zero_if_nan(round_even(y / job.scale)) + job.zero_point)));
      std::memcpy(job.codes + first + i, &bytes, count);
      nan_unless_finite += y * 0.0f;
    };
    int64_t i = outputs.begin;
    for (; i + kLanes <= outputs.end; i += kLanes) finish(i, kLanes);
    if (i < outputs.end) finish(i, outputs.end - i);
  }
  return any(nan_unless_finite != nan_unless_finite);
}

}  // namespace jaxquant::JQ_BUILD
