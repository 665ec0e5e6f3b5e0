// Where a row's arrays lie, and which positions it may see.
#pragma once

#include "kernels/attention/job.h"
#include "kernels/loops.h"

namespace jaxquant::JQ_BUILD {

JQ_INLINE Range intersection(Range a, Range b) {
  return {max(a.begin, b.begin), min(a.end, b.end)};
}
JQ_INLINE bool is_empty(Range range) { return range.end <= range.begin; }
JQ_INLINE Range hull(Range a, Range b) {
  return is_empty(a) ? b : is_empty(b) ? a : Range{min(a.begin, b.begin), max(a.end, b.end)};
}

// A set of the positions of one tile, with the first in the lowest bit.
using PositionSet = uint64_t;

JQ_INLINE int64_t tile_of(int64_t position) { return position & -kTilePositions; }

JQ_INLINE PositionSet set_of(Range positions, int64_t tile) {
  const Range inside = intersection(positions, {tile, tile + kTilePositions});
  if (is_empty(inside)) return 0;
  return ~PositionSet{0} >> (kTilePositions - length_of(inside)) << (inside.begin - tile);
}

JQ_INLINE Range range_of(PositionSet set, int64_t tile) {
  if (!set) return {};
  return {tile + __builtin_ctzll(set), tile + kTilePositions - __builtin_clzll(set)};
}

JQ_INLINE Offsets locate(const LoopNest& nest, int64_t index, Offsets offsets = {}) {
  for (int i = 0; i < nest.rank; ++i) {
    const LoopNest::Axis& axis = nest.axes[i];
    const int64_t outer = quotient(index, axis.length), here = index - outer * axis.length;
    JQ_UNROLL for (int array = 0; array < Offsets::kCount; ++array) {
      offsets.of[array] += here * axis.strides.of[array];
    }
    index = outer;
  }
  return offsets;
}

struct Row {
  int64_t query, output, residual;
  const float* bias;
  const uint8_t* mask;
  Range window;     // What causality, the local window and the lengths leave.
  bool is_padding;  // It lies past its sequence's length.

  Row(const AttentionJob& job, const Offsets& head, int64_t index) {
    const Offsets at = locate(job.rows, index, head);
    query = at.of[Offsets::kQuery];
    output = at.of[Offsets::kOutput];
    residual = at.of[Offsets::kResidual];
    bias = job.bias ? job.bias + at.of[Offsets::kBias] : nullptr;
    mask = job.mask ? job.mask + at.of[Offsets::kMask] : nullptr;
    const int64_t t = at.of[Offsets::kQueryPosition];
    is_padding = job.query_lengths && t >= job.query_lengths[at.of[Offsets::kQueryLength]];
    window = intersection({t - job.left, t + job.right + 1}, {0, is_padding ? 0 : job.positions});
    if (job.key_lengths)
      window.end = min<int64_t>(window.end, job.key_lengths[at.of[Offsets::kKeyLength]]);
  }

  // The query heads of a group nearly always do, so their masks are read once.
  JQ_INLINE bool sees_the_same_as(const Row& other) const {
    return mask == other.mask && bias == other.bias && window.begin == other.window.begin &&
           window.end == other.window.end;
  }

  // Zero past the last position.
  JQ_INLINE F32 bias_from(const AttentionJob& job, int64_t position) const {
    const int64_t count = job.positions - position;
    if (job.bias_stride == 1 && count >= kLanes) return load<F32>(bias + position);
    F32 some = {};
    for (int i = 0; i < min<int64_t>(count, kLanes); ++i)
      some[i] = bias[(position + i) * job.bias_stride];
    return some;
  }

  JQ_INLINE PositionSet unmasked(const AttentionJob& job, int64_t tile) const {
    const PositionSet inside = set_of(window, tile);
    if (!mask || !inside) return inside;
    const int64_t count = min(kTilePositions, job.positions - tile);
    PositionSet set = 0;
    if (job.mask_stride == 1 && count == kTilePositions) {
      // The product gathers the low bits of eight bytes in its top byte.
      JQ_UNROLL for (int i = 0; i < kTilePositions; i += 8) {
        set |= (load<uint64_t>(mask + tile + i) * 0x0102040810204080 >> 56) << i;
      }
    } else {
      for (int i = 0; i < count; ++i) set |= PositionSet{mask[(tile + i) * job.mask_stride]} << i;
    }
    return set & inside;
  }

  // Sets `is_biased` unless the tile's biases are all 0 or hiding, as those of an added mask are.
  JQ_INLINE PositionSet visible(const AttentionJob& job, int64_t tile, bool& is_biased) const {
    const PositionSet set = unmasked(job, tile);
    if (!bias || !set) return set;
    U32 hidden[2] = {};
    I32 nonzero = {};
    JQ_UNROLL for (int i = 0; i < kTilePositions; i += kLanes) {
      const F32 some = bias_from(job, tile + i);
      const I32 hides = some <= kHidingBias;
      hidden[i / 32] |= U32(hides) & splat(1u) << U32(lane_numbers() + i % 32);
      nonzero |= ~hides & (some != 0);
    }
    is_biased |= any(nonzero);
    return set & ~(reduce_add(hidden[0]) | PositionSet{reduce_add(hidden[1])} << 32);
  }

  // Widens `span` to what this row sees of `within`. Masks are read only outside it.
  Range widened(const AttentionJob& job, Range span, Range within) const {
    Range rest = intersection(window, within);
    if (!mask && !bias) return hull(span, rest);
    const auto seen_in = [&](int64_t tile) {
      bool is_biased = false;
      return range_of(visible(job, tile, is_biased) & set_of(rest, tile), tile);
    };
    while (!is_empty(rest) && (is_empty(span) || rest.begin < span.begin)) {
      span = hull(span, seen_in(tile_of(rest.begin)));
      rest.begin = tile_of(rest.begin) + kTilePositions;
    }
    while (!is_empty(rest) && rest.end > span.end) {
      span = hull(span, seen_in(tile_of(rest.end - 1)));
      rest.end = tile_of(rest.end - 1);
    }
    return span;
  }
};

}  // namespace jaxquant::JQ_BUILD
