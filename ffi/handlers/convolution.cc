// A convolution is a product whose rows of inputs are patches. They are gathered a *band* of rows
// at a time, which stays in the cache.

#include <algorithm>
#include <atomic>
#include <cstring>
#include <new>

#include "handlers/handlers.h"
#include "handlers/multiply.h"
#include "handlers/patches.h"
#include "handlers/products.h"
#include "handlers/workers.h"

namespace jaxquant {
namespace {

// Each thread keeps its own.
struct Band {
  std::vector<int64_t> pixels;
  std::vector<uint8_t> values, scales, zero_points;
};

uint8_t* with_room(std::vector<uint8_t>& buffer, int64_t bytes) {
  if (int64_t(buffer.size()) < bytes) buffer.resize(bytes);
  return buffer.data();
}

// Copies `width` bytes for each pixel, and neighbours together.
void gather(const int64_t* pixels, int64_t count, const void* source, int64_t width,
            uint8_t padding, uint8_t* target) {
  for (int64_t first = 0, end = 1; first < count; first = end++) {
    if (pixels[first] == Patches::kPadding) {
      std::memset(target + first * width, padding, width);
      continue;
    }
    while (end < count && pixels[end] == pixels[end - 1] + 1) ++end;
    std::memcpy(target + first * width, static_cast<const uint8_t*>(source) + pixels[first] * width,
                (end - first) * width);
  }
}

class Convolution {
 public:
  Convolution(Call& call, const ProductArrays& arrays)
      : patches_(call, arrays.input.shape, arrays.output.shape),
        channels_(arrays.input.shape.back()),
        is_depthwise_(call.flag("depthwise")) {
    // The batch axes end before the one that counts images.
    const Shape images(arrays.input.shape.begin(),
                       arrays.input.shape.end() - patches_.spatial_rank() - 1);
    matrices_ = describe_product(call, arrays, images, all_);
    const bool sums_integers = call.flag("integers");
    require(arrays.output.shape.back() == all_.n && arrays.weights.scale && !arrays.picks &&
                (is_depthwise_ ? all_.n == channels_ && all_.k == patches_.taps() && !sums_integers
                               : all_.k == patches_.taps() * channels_),
            "the filters must match the window and the channels");
    all_.inputs.block = sums_integers ? std::min(call.attribute<int64_t>("block"), all_.k) : all_.k;
    describe_parameters(arrays, images, sums_integers);
    kernels_ = sums_integers ? &in_integers(call, all_) : &in_floats(call, all_);
  }

  void run(xla::ffi::ThreadPool* pool) const {
    const int64_t height = part_of(all_.m, kMostTaskRows, 1, 1), down = divide_up(all_.m, height);
    const int64_t bands = matrices_ * down;
    const Workers workers(pool, cost_of(all_));
    // Threads take whole bands if that keeps them all busy, and otherwise share each.
    const bool shares_bands = bands < 4 * workers.count() && bands % workers.count() != 0;
    std::atomic<bool> out_of_memory = false;
    (shares_bands ? Workers(nullptr, 0) : workers).run(bands, [&](int64_t index, int) {
      const int64_t matrix = index / down, first = matrix * all_.m + index % down * height;
      try {
        multiply_band(shares_bands ? pool : nullptr, matrix,
                      {first, std::min(first + height, (matrix + 1) * all_.m)});
      } catch (const std::bad_alloc&) {
        out_of_memory = true;
      }
    });
    if (out_of_memory) throw std::bad_alloc();
  }

 private:
  // Codes have parameters for each block of each pixel's channels, or for each image.
  void describe_parameters(const ProductArrays& arrays, Shape per_image, bool sums_integers) {
    require(sums_integers == is_integer(all_.inputs.format.type) &&
                sums_integers == bool(arrays.scale) && all_.inputs.block > 0,
            "a convolution sums integers if its inputs are codes with scales");
    per_image.resize(arrays.input.shape.size(), 1);
    is_per_image_ = all_.inputs.block == all_.k && arrays.scale.shape == per_image;
    Shape per_pixel = arrays.input.shape;
    per_pixel.back() /= all_.inputs.block;
    for (const Array* array : {&arrays.scale, &arrays.zero_point}) {
      if (*array) array->of_shape(is_per_image_ ? per_image : per_pixel);
    }
    require(!sums_integers || is_per_image_ || channels_ % all_.inputs.block == 0,
            "a pixel's channels must be whole blocks");
  }

  void multiply_band(xla::ffi::ThreadPool* pool, int64_t matrix, Range rows) const {
    thread_local Band band;
    band.pixels.resize(length_of(rows) * patches_.taps());
    patches_.locate(rows, band.pixels.data());
    ProductJob job = all_;
    narrow_results(job, rows, matrix);
    if (is_depthwise_) {
      job.inputs.pixels = band.pixels.data();
    } else {
      gather_values(rows, band, job.inputs);
      job.inputs.scales = gathered(all_.inputs.scales, rows, band.pixels, band.scales);
      job.inputs.zero_points =
          gathered(all_.inputs.zero_points, rows, band.pixels, band.zero_points);
    }
    multiply(pool, *kernels_, job);
  }

  void gather_values(Range rows, Band& band, Inputs& inputs) const {
    const int64_t width = channels_ * (bits_of(inputs.format.type) / 8), taps = patches_.taps();
    uint8_t* values = with_room(band.values, length_of(rows) * taps * width);
    for (int64_t i = 0; i < length_of(rows); ++i) {
      // Padding that has parameters of its own gets zeros for those too.
      const bool shifts = is_per_image_ && inputs.zero_points;
      const int32_t zero = shifts ? inputs.zero_points[patches_.image_of(rows.begin + i)] : 0;
      gather(&band.pixels[i * taps], taps, inputs.values.data, width, uint8_t(zero),
             values + i * taps * width);
    }
    pad({values, inputs.format, length_of(rows) * all_.k, 0}, inputs.values);
  }

  template <class T>
  const T* gathered(const T* parameter, Range rows, const std::vector<int64_t>& pixels,
                    std::vector<uint8_t>& buffer) const {
    if (!parameter) return nullptr;
    const int64_t blocks = length_of(rows) * (all_.k / all_.inputs.block);
    T* result = reinterpret_cast<T*>(with_room(buffer, blocks * sizeof(T)));
    if (is_per_image_) {
      for (int64_t i = 0; i < blocks; ++i) result[i] = parameter[patches_.image_of(rows.begin + i)];
    } else {
      const int64_t width = channels_ / all_.inputs.block * sizeof(T);
      gather(pixels.data(), pixels.size(), parameter, width, 0, buffer.data());
    }
    return result;
  }

  Patches patches_;
  int64_t channels_, matrices_;
  bool is_depthwise_, is_per_image_;
  ProductJob all_;
  const ProductKernels* kernels_;
};

}  // namespace

void handle_convolution(Call& call) { Convolution(call, ProductArrays(call)).run(call.pool()); }

}  // namespace jaxquant
