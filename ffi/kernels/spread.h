// Parameters, spread over the elements of a tile. This is the only place that knows how groups lie,
// so the loops are flat, and run on whole vectors however short the rows and blocks are.
#pragma once

#include "kernels/codec.h"
#include "kernels/groups.h"

namespace jaxquant::JQ_BUILD {

// Element i has the parameter values[i >> shift]. Unless `shift` is 0, a vector's lanes share it.
struct View {
  const float* values;  // Null for an absent parameter.
  int shift;

  static constexpr int kUniform = 63;

  explicit operator bool() const { return values != nullptr; }
  JQ_INLINE F32 at(int64_t i) const {
    return shift ? splat(values[i >> shift]) : load<F32>(values + i);
  }
};

// Decodes `count` elements, and may write up to the end of the last vector.
void read_floats(const Stream& stream, int64_t first, int64_t count, float* floats);

class Spread {
 public:
  explicit Spread(const Parameter& parameter) : parameter_(parameter) {}

  // For up to kTile elements. It can be read in whole vectors, until the next call.
  JQ_INLINE View at(int64_t start, int64_t count) {
    if (!parameter_.values.data) return {};
    if (parameter_.values.size == 1) return {groups(0, 1, false), View::kUniform};
    return varying(start, count);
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
    int64_t key = -1, count = 0;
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
  void expand(int64_t start, int64_t count, float* floats);

  const Parameter& parameter_;
  Cache decoded_, expanded_;
};

struct AffineView {
  View scale, zero_point, tensor_scale;

  JQ_INLINE F32 full_scale(int64_t i) const {
    return tensor_scale ? scale.at(i) * tensor_scale.at(i) : scale.at(i);
  }
};

struct AffineSpread {
  Spread scale, zero_point, tensor_scale;

  explicit AffineSpread(const Affine& affine)
      : scale(affine.scale), zero_point(affine.zero_point), tensor_scale(affine.tensor_scale) {}

  JQ_INLINE AffineView at(int64_t start, int64_t count) {
    return {scale.at(start, count), zero_point.at(start, count), tensor_scale.at(start, count)};
  }
};

}  // namespace jaxquant::JQ_BUILD
