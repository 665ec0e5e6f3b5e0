// Which pixels a convolution's window covers. The pixels of all images are numbered together, and
// so are those of the result. Each of those has a *patch*, with a pixel for each *tap* of the
// filter.
#pragma once

#include "handlers/call.h"

namespace jaxquant {

class Patches {
 public:
  static constexpr int64_t kPadding = -1;

  // Both shapes are (*images, *spatial, channels).
  Patches(Call& call, const Shape& input, const Shape& output);

  int spatial_rank() const { return int(axes_.size()); }
  int64_t taps() const { return int64_t(offsets_.size()); }
  int64_t image_of(int64_t row) const { return row / results_in_image_; }

  // Writes the patches of these pixels of the result, one after another.
  void locate(Range rows, int64_t* pixels) const;

 private:
  struct Axis {
    int64_t window, stride, padding, input_dilation, window_dilation;
    int64_t input, output, pitch;  // Lengths, and the pixels from one index to the next.
  };

  // `starts` has the first tap's place along each axis of the dilated input.
  void locate_at_edge(int64_t origin, const int64_t* starts, int64_t* pixels) const;

  std::vector<Axis> axes_;
  std::vector<int64_t> offsets_;  // Of each tap from the first.
  int64_t pixels_in_image_ = 1, results_in_image_ = 1;
};

}  // namespace jaxquant
