// Which pixels a convolution's window covers. The pixels of all images are numbered together, and
// so are those of the result. Each of those has a *patch*, with a pixel for each *tap* of the
// filter.
#pragma once

#include "handlers/call.h"

namespace jaxquant {

class Patches {
 public:
  static constexpr int64_t kPadding = -1;

  struct Axis {
    int64_t window, stride, padding, input_dilation, window_dilation;
    int64_t input, output;  // Lengths.
    int64_t pitch = 0;      // The pixels from one index to the next.
  };

  // Both shapes are (*images, *spatial, channels).
  static std::vector<Axis> axes_of(Call& call, const Shape& input, const Shape& output);
  explicit Patches(std::vector<Axis> axes);

  const std::vector<Axis>& axes() const { return axes_; }
  int64_t taps() const { return int64_t(offsets_.size()); }
  int64_t in_image() const { return patches_in_image_; }

  // Writes these patches one after another, as the numbers of their pixels.
  void locate(Range patches, int64_t* pixels) const;
  // The same with `width` bytes of `source` for each pixel. `buffer` has room for one patch.
  void gather(Range patches, const uint8_t* source, int64_t width, uint8_t padding, uint8_t* target,
              int64_t* buffer) const;

 private:
  // Calls `inside(first pixel)` for a patch without padding, and otherwise `at_edge(origin,
  // starts)`, with the image's first pixel and the first tap's place along each dilated axis.
  template <class Inside, class AtEdge>
  void for_each(Range patches, Inside inside, AtEdge at_edge) const;
  void locate_at_edge(int64_t origin, const int64_t* starts, int64_t* pixels) const;

  std::vector<Axis> axes_;
  std::vector<int64_t> offsets_;  // Of each tap from the first.
  int64_t pixels_in_image_ = 1, patches_in_image_ = 1;
};

}  // namespace jaxquant
