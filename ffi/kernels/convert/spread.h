// Parameters, spread over the elements of a tile. This is the only place that knows how groups lie,
// so the loops are flat, and run on whole vectors however short the rows and blocks are.
#pragma once

#include "kernels/convert/groups.h"
#include "kernels/formats/codec.h"

namespace jaxquant::JQ_BUILD {

// A vector of parameters for every 2^shift elements, so that loops read any grouping the same way.
// With four lanes:
//
//   one group     a a a a                      kUniform
//   blocks of 8   a a a a  b b b b  c c c c    3, so each vector serves two of elements
//   blocks of 3   a a a b  b b c c  c d d d    kPerElement
struct View {
  const float* values;  // Null for an absent parameter.
  int shift;

  static constexpr int kPerElement = __builtin_ctz(kLanes), kUniform = 62;

  explicit operator bool() const { return values != nullptr; }
  JQ_INLINE F32 at(int64_t i) const { return load<F32>(values + (i >> shift) * kLanes); }
};

// Decodes `count` elements, and may write up to the end of the last vector.
void read_floats(const Stream& stream, int64_t first, int64_t count, float* floats);

class Spread {
 public:
  explicit Spread(const Parameter& parameter) : parameter_(parameter) {}

  // For up to kTile elements. It can be read in whole vectors, until the next call.
  JQ_INLINE View at(int64_t start, int64_t count) {
    if (!parameter_.values.data) return {};
    if (parameter_.values.size > 1) return varying(start, count);
    return expanded_.count ? View{expanded_.floats, View::kUniform}
                           : repeated(0, 1, View::kUniform);
  }

  // The values of up to kTile consecutive groups.
  JQ_INLINE const float* groups(int64_t first, int64_t count, bool as_vectors) {
    const Stream& values = parameter_.values;
    const int64_t end = first + (as_vectors ? ceil_to(count, kLanes) : count);
    if (values.format.type == kF32 && end <= values.size)
      return reinterpret_cast<const float*>(values.data) + first;
    if (!decoded_.holds(first, count))
      read_floats(values, first, count, decoded_.refill(first, count));
    return decoded_.floats;
  }

  // A tile length at which the parameters repeat, if there is one, so that they are staged once.
  int64_t best_tile() const;

 private:
  struct Cache {
    static constexpr int64_t kNoKey = -1;

    int64_t key = kNoKey, count = 0;
    alignas(F32) float floats[kTile + kLanes];

    bool holds(int64_t wanted_key, int64_t wanted_count) const {
      return key == wanted_key && count >= wanted_count;
    }
    float* refill(int64_t new_key, int64_t new_count) {
      key = new_key;
      count = new_count;
      return floats;
    }
  };

  View varying(int64_t start, int64_t count);
  View repeated(int64_t first_group, int64_t count, int shift);
  void expand(int64_t start, int64_t count, float* floats);

  const Parameter& parameter_;
  Cache decoded_, expanded_;
};

struct AffineView {
  View scale, zero_point;
};

// The scale has the tensor scale multiplied in.
class AffineSpread {
 public:
  explicit AffineSpread(const Affine& affine)
      : scale_(affine.scale), zero_point_(affine.zero_point), tensor_scale_(affine.tensor_scale) {}

  JQ_INLINE AffineView at(int64_t start, int64_t count) {
    const View scale = scale_.at(start, count), factor = tensor_scale_.at(start, count);
    return {factor ? product(scale, factor, count) : scale, zero_point_.at(start, count)};
  }

  int64_t best_tile() const { return min(scale_.best_tile(), zero_point_.best_tile()); }

 private:
  View product(View a, View b, int64_t count);

  Spread scale_, zero_point_, tensor_scale_;
  alignas(F32) float products_[kTile];
};

}  // namespace jaxquant::JQ_BUILD
