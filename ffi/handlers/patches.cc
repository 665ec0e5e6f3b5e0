#include "handlers/patches.h"

#include <algorithm>

namespace jaxquant {
namespace {

constexpr size_t kFields = 5;            // For each axis, in the attribute.
constexpr int64_t kLongest = 1ll << 30;  // Products of two such lengths cannot overflow.

}  // namespace

Patches::Patches(Call& call, const Shape& input, const Shape& output) : offsets_{0} {
  const auto fields = call.attribute<xla::ffi::Span<const int64_t>>("window");
  const size_t rank = fields.size() / kFields;
  require(fields.size() == rank * kFields && rank <= kMaxAxes && input.size() > rank + 1 &&
              input.size() == output.size() &&
              std::equal(input.begin(), input.end() - rank - 1, output.begin()),
          "the input and the result must be images with the window's axes");
  axes_.resize(rank);
  int64_t taps = 1;
  for (size_t i = rank; i-- > 0;) {
    const int64_t* field = &fields[i * kFields];
    const size_t place = input.size() - 1 - rank + i;
    const Axis axis = {field[0], field[1],     field[2],      field[3],
                       field[4], input[place], output[place], pixels_in_image_};
    const auto [least, most] =
        std::minmax({axis.window, axis.stride, axis.input_dilation, axis.window_dilation});
    require(0 < least && most < kLongest && -kLongest < axis.padding && axis.padding < kLongest &&
                (taps *= axis.window) < kLongest,
            "a window's size, strides and dilations must be positive, and below 2^30");
    axes_[i] = axis;
    pixels_in_image_ *= axis.input, results_in_image_ *= axis.output;
  }
  for (const Axis& axis : axes_) {
    std::vector<int64_t> longer;
    for (const int64_t offset : offsets_) {
      for (int64_t tap = 0; tap < axis.window; ++tap)
        longer.push_back(offset + std::min(tap * axis.window_dilation, axis.input) * axis.pitch);
    }
    offsets_ = std::move(longer);
  }
}

void Patches::locate(Range rows, int64_t* pixels) const {
  const int64_t taps = this->taps();
  for (int64_t row = rows.begin; row < rows.end; ++row, pixels += taps) {
    int64_t starts[kMaxAxes], rest = row, first = 0;
    bool is_inside = true;
    for (int i = spatial_rank() - 1; i >= 0; --i) {
      const Axis& axis = axes_[i];
      const int64_t outer = quotient(rest, axis.output);
      starts[i] = (rest - outer * axis.output) * axis.stride - axis.padding;
      is_inside &= axis.input_dilation == 1 && starts[i] >= 0 &&
                   starts[i] + (axis.window - 1) * axis.window_dilation < axis.input;
      if (is_inside) first += starts[i] * axis.pitch;
      rest = outer;
    }
    const int64_t origin = rest * pixels_in_image_;
    if (is_inside) {
      for (int64_t tap = 0; tap < taps; ++tap) pixels[tap] = origin + first + offsets_[tap];
    } else {
      locate_at_edge(origin, starts, pixels);
    }
  }
}

void Patches::locate_at_edge(int64_t origin, const int64_t* starts, int64_t* pixels) const {
  // Each axis multiplies the taps so far. Going backwards overwrites none that is still needed.
  pixels[0] = origin;
  int64_t count = 1;
  for (const Axis& axis : axes_) {
    const int64_t dilation = axis.input_dilation;
    for (int64_t i = count - 1; i >= 0; --i) {
      const int64_t outer = pixels[i];
      for (int64_t tap = 0; tap < axis.window; ++tap) {
        const int64_t place = *starts + tap * axis.window_dilation;
        const int64_t index = dilation == 1 ? place : place / dilation;
        const bool exists =
            outer != kPadding && place >= 0 && index < axis.input && index * dilation == place;
        pixels[i * axis.window + tap] = exists ? outer + index * axis.pitch : kPadding;
      }
    }
    count *= axis.window, ++starts;
  }
}

}  // namespace jaxquant
