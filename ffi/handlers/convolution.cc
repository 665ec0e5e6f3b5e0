// A convolution is a product whose rows of inputs are patches. They are gathered (im2col) a
// *band* of rows at a time, which stays in the cache.

#include <algorithm>
#include <atomic>
#include <cmath>
#include <new>
#include <optional>

#include "handlers/handlers.h"
#include "handlers/multiply.h"
#include "handlers/patches.h"
#include "handlers/products.h"
#include "handlers/workers.h"

namespace jaxquant {
namespace {

using Axes = std::vector<Patches::Axis>;

constexpr int64_t kMaxBandBytes = 1 << 22, kMaxWinogradTiles = 96;

// Each thread keeps its own.
struct Band {
  std::vector<int64_t> pixels, result_pixels;
  std::vector<uint8_t> values;
  std::vector<float> scales;
  std::vector<int32_t> zero_points;
};

template <class T>
T* with_room(std::vector<T>& buffer, int64_t count) {
  if (int64_t(buffer.size()) < count) buffer.resize(count);
  return buffer.data();
}

// It stops early, since inputs that have any negative codes have many.
bool is_rectified(const Stream& codes) {
  constexpr int64_t kAtOnce = 1 << 12;
  uint8_t bits = 0;
  for (int64_t first = 0; first < codes.size && bits < 0x80; first += kAtOnce) {
    const uint8_t* some = codes.data + first;
    for (int64_t i = 0, count = std::min(kAtOnce, codes.size - first); i < count; ++i)
      bits |= some[i];
  }
  return bits < 0x80;
}

// The 4 x 4 pixels that give each Winograd tile of 2 x 2 results, and where those go.
struct WinogradTiles {
  Patches inputs, results;

  static std::optional<WinogradTiles> of(const Axes& axes) {
    Axes inputs, results;
    for (const Patches::Axis& axis : axes) {
      if (axes.size() != 2 || axis.window != 3 ||
          std::max({axis.stride, axis.input_dilation, axis.window_dilation}) > 1)
        return std::nullopt;
      const int64_t count = divide_up(axis.output, 2);
      inputs.push_back({4, 2, axis.padding, 1, 1, axis.input, count});
      results.push_back({2, 2, 0, 1, 1, axis.output, count});
    }
    return WinogradTiles{Patches(inputs), Patches(results)};
  }
};

struct Epilogue {
  EpilogueKernel& kernel;
  EpilogueJob job;
  float* scales;  // If it quantizes: one for each image, which NaN or inf there makes NaN.
};

class Convolution {
 public:
  Convolution(Call& call, const ProductArrays& arrays, const Epilogue* epilogue = nullptr)
      : epilogue_(epilogue),
        channels_(arrays.input.shape.back()),
        is_depthwise_(call.flag("depthwise")) {
    const Axes axes = Patches::axes_of(call, arrays.input.shape, arrays.output.shape);
    // The batch axes end before the one that counts images.
    const Shape images(arrays.input.shape.begin(), arrays.input.shape.end() - axes.size() - 1);
    matrices_ = describe_product(call, arrays, images, all_);
    const bool sums_integers = call.flag("integers");
    int64_t terms = is_depthwise_ ? 1 : channels_;
    for (const Patches::Axis& axis : axes) {
      require(terms <= all_.k / axis.window, "the filters must cover the window");
      terms *= axis.window;
    }
    require(arrays.output.shape.back() == all_.n && arrays.weights.scale && !arrays.indices &&
                all_.k == terms && (!is_depthwise_ || (all_.n == channels_ && !sums_integers)),
            "the filters must match the window and the channels");
    all_.inputs.block = sums_integers ? std::min(call.attribute<int64_t>("block"), all_.k) : all_.k;
    describe_parameters(arrays, images, sums_integers);
    kernels_ = sums_integers ? &in_integers(call, all_) : &in_floats(call, all_);
    patches_.emplace(axes);
    image_pixels_ = patches_->in_image();
    if (is_per_image_ && kernels_->supports_winograd && kernels_->supports_winograd(all_))
      try_winograd(axes);
    all_.inputs.channels = channels_;
    reads_pixels_ = is_depthwise_ || result_patches_ ||
                    (is_per_image_ && kernels_->supports_pixels && kernels_->supports_pixels(all_));
    // A zero point would pad the images, and might be negative.
    if (arrays.input.type() == kS8 && !arrays.zero_point && !reads_pixels_)
      all_.inputs.are_rectified = is_rectified(arrays.input.stream);
  }

  void run(xla::ffi::ThreadPool* pool) const {
    const int64_t most = result_patches_ ? kMaxWinogradTiles : kMaxBandBytes / (all_.k * width());
    const int64_t tallest = std::clamp<int64_t>(most, 1, kMaxTaskRows);
    const Workers workers(pool, cost_of(all_));
    const bool has_enough = all_.m > workers.count() * tallest;
    const int64_t height = part_of(all_.m, tallest, has_enough ? workers.count() : 1, 1);
    const int64_t down = divide_up(all_.m, height), bands = matrices_ * down;
    // Threads take whole bands if that keeps them all busy, and otherwise share each.
    const bool shares_bands = bands < 4 * workers.count() && bands % workers.count() != 0 &&
                              (bands < workers.count() || all_.n > kMicropanelWidth);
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
  int64_t width() const { return bits_of(all_.inputs.format.type) / 8; }

  // Codes have parameters for each block of each pixel's channels, or for each image.
  void describe_parameters(const ProductArrays& arrays, Shape per_image, bool sums_integers) {
    require(sums_integers == is_integer(all_.inputs.format.type) &&
                sums_integers == bool(arrays.scale) && all_.inputs.block > 0,
            "a convolution sums integers if its inputs are codes with scales");
    per_image.resize(arrays.input.shape.size(), 1);
    Shape per_pixel = arrays.input.shape;
    per_pixel.back() /= all_.inputs.block;
    is_per_image_ =
        all_.inputs.block == all_.k && arrays.scale.shape == per_image && per_image != per_pixel;
    for (const Array* array : {&arrays.scale, &arrays.zero_point}) {
      if (*array) array->of_shape(is_per_image_ ? per_image : per_pixel);
    }
    require(!sums_integers || is_per_image_ || channels_ % all_.inputs.block == 0,
            "a pixel's channels must be whole blocks");
  }

  // If that saves products, the rows become Winograd tiles. Their filters cost as much as three
  // more.
  void try_winograd(const Axes& axes) {
    std::optional<WinogradTiles> tiles = WinogradTiles::of(axes);
    if (!tiles) return;
    const int64_t rows = all_.m / patches_->in_image() * tiles->inputs.in_image();
    if (16 * (rows + 3) >= 9 * all_.m) return;
    patches_ = std::move(tiles->inputs), result_patches_ = std::move(tiles->results);
    all_.m = rows, all_.output.size = matrices_ * rows * all_.n;
  }

  void multiply_band(xla::ffi::ThreadPool* pool, int64_t matrix, Range rows) const {
    thread_local Band band;
    ProductJob job = all_;
    narrow_results(job, rows, matrix);
    if (result_patches_) {
      job.output.data = all_.output.data;
      job.result_pixels = located(*result_patches_, rows, band.result_pixels);
    }
    if (reads_pixels_) {
      job.inputs.pixels = located(*patches_, rows, band.pixels);
    } else {
      gather_values(rows, band, job.inputs);
    }
    job.inputs.scales = gathered(all_.inputs.scales, rows, band, band.scales);
    job.inputs.zero_points = gathered(all_.inputs.zero_points, rows, band, band.zero_points);
    const auto after = [&](const Task& task) {
      if (!result_patches_) {
        const Range own = {rows.begin + task.rows.begin, rows.begin + task.rows.end};
        return for_each_image(own,
                              [&](int64_t, Range part, int64_t) { finish(part, task.outputs); });
      }
      for (int64_t i = 4 * task.rows.begin; i < 4 * task.rows.end; i += 2) {
        const int64_t left = job.result_pixels[i], right = job.result_pixels[i + 1];
        if (left != Patches::kPadding) finish({left, std::max(left, right) + 1}, task.outputs);
      }
    };
    multiply(pool, *kernels_, &job, 1, epilogue_ ? AfterTask(std::ref(after)) : nullptr);
  }

  // The `pixels` lie in one image, which other threads may mark too.
  void finish(Range pixels, Range outputs) const {
    float nan = NAN;
    if (epilogue_->kernel(epilogue_->job, pixels, outputs))
      __atomic_store(epilogue_->scales + pixels.begin / image_pixels_, &nan, __ATOMIC_RELAXED);
  }

  static const int64_t* located(const Patches& patches, Range rows, std::vector<int64_t>& pixels) {
    patches.locate(rows, with_room(pixels, length_of(rows) * patches.taps()));
    return pixels.data();
  }

  // Calls `body(image, its rows, how many come before them)`.
  template <class Body>
  void for_each_image(Range rows, Body body) const {
    const int64_t count = patches_->in_image();
    for (int64_t image = rows.begin / count; image * count < rows.end; ++image) {
      const int64_t first = std::max(rows.begin, image * count);
      body(image, Range{first, std::min(rows.end, (image + 1) * count)}, first - rows.begin);
    }
  }

  void gather_values(Range rows, Band& band, Inputs& inputs) const {
    uint8_t* values = with_room(band.values, length_of(rows) * all_.k * width());
    for_each_image(rows, [&](int64_t image, Range part, int64_t before) {
      // Padding that has parameters of its own gets zeros for those too.
      const int32_t zero = is_per_image_ && inputs.zero_points ? inputs.zero_points[image] : 0;
      patches_->gather(part, inputs.values.data, channels_ * width(), uint8_t(zero),
                       values + before * all_.k * width(),
                       with_room(band.pixels, patches_->taps()));
    });
    pad({values, inputs.format, length_of(rows) * all_.k, 0}, inputs.values);
  }

  template <class T>
  const T* gathered(const T* parameter, Range rows, Band& band, std::vector<T>& buffer) const {
    if (!parameter) return nullptr;
    T* result = with_room(buffer, length_of(rows) * (all_.k / all_.inputs.block));
    if (is_per_image_) {
      for_each_image(rows, [&](int64_t image, Range part, int64_t before) {
        std::fill_n(result + before, length_of(part), parameter[image]);
      });
    } else {
      patches_->gather(rows, reinterpret_cast<const uint8_t*>(parameter),
                       channels_ / all_.inputs.block * sizeof(T), 0,
                       reinterpret_cast<uint8_t*>(result),
                       with_room(band.pixels, patches_->taps()));
    }
    return result;
  }

  const Epilogue* epilogue_;
  int64_t channels_, matrices_, image_pixels_;
  bool is_depthwise_, is_per_image_, reads_pixels_;
  ProductJob all_;
  const ProductKernels* kernels_;
  std::optional<Patches> patches_;
  std::optional<Patches> result_patches_;  // If the rows are Winograd tiles.
};

float* floats_of(const Array& array, const Shape& shape) {
  return reinterpret_cast<float*>(array.of_type({kF32}).of_shape(shape).stream.data);
}

}  // namespace

void handle_convolution(Call& call) {
  require(call.result_count() == 1, "a convolution has one result");
  Convolution(call, read_products(call, 1)[0]).run(call.pool());
}

void handle_epilogue(Call& call) {
  const Array terms = call.operand(), residual = call.operand(), scale = call.operand(),
              zero_point = call.operand();
  require(!call.operand() && call.result_count() == (scale ? 3 : 1),
          "there must be a scale of one level just if there are codes to write");
  const ProductArrays arrays = std::move(read_products(call, 1)[0]);
  const Shape& shape = arrays.output.shape;
  require(shape.size() == Patches::axes_of(call, arrays.input.shape, shape).size() + 2,
          "an epilogue takes one axis of images");
  Epilogue epilogue = {call.build().epilogue, {}, nullptr};
  EpilogueJob& job = epilogue.job;
  job.results = floats_of(arrays.output, shape), job.n = shape.back();
  job.terms = floats_of(terms, {3, job.n});
  job.residual = residual ? floats_of(residual, shape) : nullptr;
  job.rectifies = call.flag("rectifies");
  if (scale) {
    Shape groups(shape.size(), 1);
    const Stream codes = call.result().of_type({kS8, kU8}).of_shape(shape).stream;
    job.codes = codes.data, job.format = codes.format, job.scale = *floats_of(scale, groups);
    if (zero_point) {
      const uint8_t byte = *zero_point.of_type({codes.format.type}).of_shape(groups).stream.data;
      job.zero_point = codes.format.type == kS8 ? int8_t(byte) : byte;
    }
    groups[0] = shape[0];
    epilogue.scales = floats_of(call.result(), groups);
    std::fill_n(epilogue.scales, shape[0], job.scale);
  }
  Convolution(call, arrays, &epilogue).run(call.pool());
}

}  // namespace jaxquant
