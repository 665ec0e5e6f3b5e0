// Parameters, broadcast to the elements of a tile. Only this file knows the layout of the groups,
// so the loops are flat, and run on whole vectors however short the rows and blocks are.
#pragma once

#include "kernels/convert/groups.h"
#include "kernels/convert/strips.h"

namespace jaxquant::JQ_BUILD {

// A parameter for every 2^shift elements, so that loops read any grouping the same way. A vector
// either has one for each lane, or lies within a block:
//
//   grouping       values              shift
//   one group      a                   kUniform
//   blocks of 32   a b c               5
//   blocks of 3    a a a b b b c c c   kPerElement
struct View {
  const float* values;  // Null for an absent parameter.
  int shift;

  static constexpr int kPerElement = 0, kUniform = 62;

  explicit operator bool() const { return values != nullptr; }

  JQ_INLINE F32 at(int64_t i) const {
    return shift == kPerElement ? load<F32>(values + i) : splat(values[i >> shift]);
  }

  JQ_INLINE void at(int64_t i, Strip<F32>& strip) const {
    if (shift >= __builtin_ctz(kStrip)) {
      JQ_EACH_VECTOR(v) strip[v] = splat(values[i >> shift]);
    } else if (shift == kPerElement) {
      JQ_EACH_VECTOR(v) strip[v] = load<F32>(values + i + v * kLanes);
    } else {
      const float* first = values + (i >> shift);
      JQ_EACH_VECTOR(v) strip[v] = splat(first[int64_t{v * kLanes} >> shift]);
    }
  }

  JQ_INLINE View or_zero() const {
    static constexpr float kZero = 0;
    return values ? *this : View{&kZero, kUniform};
  }
};

// Fills `floats` with `function` of two parameters, once a group, for a tile of `count` elements.
template <class Function>
JQ_INLINE View combine(View a, View b, int64_t count, float* floats, Function function) {
  const int shift = min(a.shift, b.shift);
  const auto groups = [=](View view, int64_t first) JQ_INLINE_LAMBDA {
    if (view.shift == shift && shift != View::kUniform) return load<F32>(view.values + first);
    // Where the groups of `view` are longer, a vector of shorter ones may still lie in one of them.
    const int ratio = view.shift - shift;
    if (ratio == 0 || int64_t{1} << ratio >= kLanes) return splat(view.values[first >> ratio]);
    return gather(view.values, (lane_numbers() + int32_t(first)) >> ratio);
  };
  for (int64_t i = 0; i <= (ceil_to(count, kStrip) - 1) >> shift; i += kLanes) {
    store(floats + i, function(groups(a, i), groups(b, i)));
  }
  return {floats, shift};
}

// Decodes `count` elements, and may write up to the end of the last vector.
void read_floats(const Stream& stream, int64_t first, int64_t count, float* floats);

class Broadcaster {
 public:
  explicit Broadcaster(const Parameter& parameter) : parameter_(parameter) {}

  // For up to kTile elements. It can be read in whole strips, until the next call.
  JQ_INLINE View at(int64_t start, int64_t count) {
    if (!parameter_.values.data) return {};
    return parameter_.values.size > 1 ? varying(start, count) : uniform(0, count);
  }

  // Whether the last view had the values of the one before it.
  bool has_repeated() const { return has_repeated_; }

  // The values of up to kTile consecutive groups. With `is_padded`, reading may go on past them.
  JQ_INLINE const float* groups(int64_t first, int64_t count, bool is_padded) {
    const Stream& values = parameter_.values;
    if (values.format.type == kF32 && !is_padded)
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
    alignas(F32) float floats[kTile + kStrip];

    bool holds(int64_t wanted_key, int64_t wanted_count) const {
      return key == wanted_key && count >= wanted_count;
    }
    float* refill(int64_t new_key, int64_t new_count) {
      key = new_key;
      count = new_count;
      // The lanes past the end are never used, but stray subnormals there would be slow.
      std::memset(floats + count, 0, kStrip * sizeof(float));
      return floats;
    }
  };

  // `key` tells apart the values of views with one shift.
  View noted(View view, int64_t key, int64_t count) {
    has_repeated_ = last_.shift == view.shift && last_.key == key && last_.count == count;
    last_ = {view.shift, key, count};
    return view;
  }

  View uniform(int64_t group, int64_t count) {
    return noted({groups(group, 1, false), View::kUniform}, group, count);
  }
  View varying(int64_t start, int64_t count);
  void expand(int64_t start, int64_t count, float* floats);

  const Parameter& parameter_;
  Cache decoded_, expanded_;
  struct {
    int shift;
    int64_t key, count;
  } last_ = {};
  bool has_repeated_ = true;
};

struct AffineView {
  View scale, zero_point;
};

// The scale has the tensor scale multiplied in.
class AffineBroadcaster {
 public:
  explicit AffineBroadcaster(const Affine& affine)
      : scale_(affine.scale), zero_point_(affine.zero_point), tensor_scale_(affine.tensor_scale) {}

  AffineView at(int64_t start, int64_t count);

  int64_t best_tile() const { return min(scale_.best_tile(), zero_point_.best_tile()); }

  bool has_repeated() const {
    return scale_.has_repeated() && zero_point_.has_repeated() && tensor_scale_.has_repeated();
  }

 private:
  Broadcaster scale_, zero_point_, tensor_scale_;
  alignas(F32) float products_[kTile];
};

}  // namespace jaxquant::JQ_BUILD
