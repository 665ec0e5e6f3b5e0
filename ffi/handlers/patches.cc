#include "handlers/patches.h"

#include <algorithm>
#include <cstring>

namespace jaxquant {
namespace {

constexpr size_t kFields = 5;              // For each axis, in the attribute.
constexpr int64_t kMaxLength = 1ll << 30;  // Products of two such lengths cannot overflow.

// A call of `memcpy` takes several times as long as copying a first layer's few channels.
inline void copy_run(uint8_t* target, const uint8_t* source, int64_t bytes) {
  if (bytes < 16 || bytes > 32) return void(std::memcpy(target, source, bytes));
  std::memcpy(target, source, 16), std::memcpy(target + bytes - 16, source + bytes - 16, 16);
}

}  // namespace

std::vector<Patches::Axis> Patches::axes_of(Call& call, const Shape& input, const Shape& output) {
  const auto fields = call.attribute<xla::ffi::Span<const int64_t>>("window");
  const size_t rank = fields.size() / kFields;
  require(fields.size() == rank * kFields && 0 < rank && rank <= kMaxAxes &&
              input.size() > rank + 1 && input.size() == output.size() &&
              std::equal(input.begin(), input.end() - rank - 1, output.begin()),
          "the input and the result must be images with the window's axes");
  std::vector<Axis> axes;
  for (size_t i = 0, place = input.size() - 1 - rank; i < rank; ++i, ++place) {
    const int64_t* field = &fields[i * kFields];
    const Axis axis = {field[0], field[1],     field[2],     field[3],
                       field[4], input[place], output[place]};
    const auto [least, most] =
        std::minmax({axis.window, axis.stride, axis.input_dilation, axis.window_dilation});
    require(
        0 < least && most < kMaxLength && -kMaxLength < axis.padding && axis.padding < kMaxLength,
        "a window's size, strides and dilations must be positive, and below 2^30");
    axes.push_back(axis);
  }
  return axes;
}

Patches::Patches(std::vector<Axis> axes) : axes_(std::move(axes)), offsets_{0} {
  for (auto axis = axes_.rbegin(); axis != axes_.rend(); ++axis) {
    axis->pitch = pixels_in_image_;
    pixels_in_image_ *= axis->input, patches_in_image_ *= axis->output;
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

template <class Inside, class AtEdge>
void Patches::for_each(Range patches, Inside inside, AtEdge at_edge) const {
  const auto fits = [](const Axis& axis, int64_t start) {
    return axis.input_dilation == 1 && start >= 0 &&
           start + (axis.window - 1) * axis.window_dilation < axis.input;
  };
  const Axis last = axes_.back();
  const int outer_axes = int(axes_.size()) - 1;
  for (int64_t patch = patches.begin; patch < patches.end;) {
    // A line of patches differs only along the last axis.
    int64_t starts[kMaxAxes], rest = patch / last.output, first = 0;
    bool line_fits = true;
    for (int i = outer_axes - 1; i >= 0; rest /= axes_[i--].output) {
      const Axis& axis = axes_[i];
      starts[i] = rest % axis.output * axis.stride - axis.padding;
      line_fits &= fits(axis, starts[i]);
      if (line_fits) first += starts[i] * axis.pitch;
    }
    const int64_t origin = rest * pixels_in_image_;
    for (int64_t i = patch % last.output; i < last.output && patch < patches.end; ++i, ++patch) {
      const int64_t start = starts[outer_axes] = i * last.stride - last.padding;
      line_fits&& fits(last, start) ? inside(origin + first + start) : at_edge(origin, starts);
    }
  }
}

void Patches::locate(Range patches, int64_t* pixels) const {
  for_each(
      patches,
      [&](int64_t first) {
        for (const int64_t offset : offsets_) *pixels++ = first + offset;
      },
      [&](int64_t origin, const int64_t* starts) {
        locate_at_edge(origin, starts, pixels);
        pixels += taps();
      });
}

void Patches::gather(Range patches, const uint8_t* source, int64_t width, uint8_t padding,
                     uint8_t* target, int64_t* buffer) const {
  // Neighbours are copied together.
  const int64_t taps = this->taps(),
                run = axes_.back().window_dilation == 1 ? axes_.back().window : 1;
  for_each(
      patches,
      [&](int64_t first) {
        for (int64_t tap = 0; tap < taps; tap += run, target += run * width)
          copy_run(target, source + (first + offsets_[tap]) * width, run * width);
      },
      [&](int64_t origin, const int64_t* starts) {
        locate_at_edge(origin, starts, buffer);
        for (int64_t first = 0, end = 1; first < taps; first = end++) {
          const bool pads = buffer[first] == kPadding;
          while (end < taps && buffer[end] == buffer[end - 1] + !pads) ++end;
          const int64_t bytes = (end - first) * width;
          pads ? std::memset(target, padding, bytes)
               : std::memcpy(target, source + buffer[first] * width, bytes);
          target += bytes;
        }
      });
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
