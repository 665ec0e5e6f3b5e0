// The finite extremes of each group.

#include "kernels/convert/groups.h"
#include "kernels/formats/codec.h"
#include "kernels/formats/order.h"
#include "kernels/kernels.h"

namespace jaxquant::JQ_BUILD {
namespace {

// Rows shorter than this are folded side by side, to fill the vectors.
constexpr int64_t kShortRow = 128;

// For a symmetric rule only `high` is kept, and it is of the magnitudes.
template <class Source, class IsSymmetric>
class Finder {
 public:
  Finder(const CalibrateJob& job, Source source, IsSymmetric symmetric, int64_t end)
      : coder_(job.input.format),
        data_(job.input.data),
        source_(source),
        symmetric_(symmetric),
        end_(end) {}

  JQ_NOINLINE bool find(const Grouping& grouping, int64_t start, Extremes extremes) const {
    const Finder self = *this;
    const auto [length, block] = last_axis(grouping);
    while (start < end_) {
      const Position position = locate(grouping, start);
      const int64_t group = position.row_group + position.column / block - extremes.first;
      int32_t *low = extremes.low + group, *high = extremes.high + group;
      const int64_t count = min(length - position.column, end_ - start);
      int64_t rows = count == length ? min(position.rows_onwards, (end_ - start) / length) : 1;
      if (block > 1) {
        for (int64_t row = 0; row < rows; ++row)
          self.along_blocks(start + row * count, count, block, position.column % block, low, high);
      } else if (length < kShortRow && rows >= 4 * kLanes) {
        rows -= rows % kLanes;
        self.down_short_rows(start, length, rows, low, high);
      } else {
        self.down_rows(start, count, rows, low, high);
      }
      start += rows * count;
    }
    return true;
  }

 private:
  struct Bounds {
    I32 low = splat(kNoLow), high = splat(kNoHigh);
  };

  JQ_INLINE void include(Bounds& bounds, F32 v) const {
    const I32 magnitude = magnitude_bits(v), key = symmetric_ ? magnitude : order_key(v);
    bounds.high = magnitude < kInfinityBits ? max(bounds.high, key) : bounds.high;
    if (!symmetric_) bounds.low = magnitude < kInfinityBits ? min(bounds.low, key) : bounds.low;
  }

  JQ_INLINE F32 read(int64_t start) const {
    prefetch(data_, (start + kTile) * bits_of(source_) >> 3);
    return coder_.read(source_, data_, start);
  }

  // Fewer than kLanes values, and NaN after them.
  JQ_INLINE F32 read_some(int64_t start, int64_t count) const {
    const int width = bits_of(source_) / 8;
    const uint8_t* values = data_ + start * width;
    uint8_t padded[sizeof(F32)];
    if (start + kLanes > end_) {
      store(padded, F32{});
      values = static_cast<uint8_t*>(std::memcpy(padded, values, count * width));
    }
    return lane_numbers() < int32_t(count) ? coder_.read(source_, values, 0) : F32(splat(kNanBits));
  }

  JQ_INLINE Bounds of_run(int64_t start, int64_t count) const {
    Bounds even, odd;
    int64_t i = 0;
    for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
      include(even, read(start + i));
      include(odd, read(start + i + kLanes));
    }
    if (i + kLanes <= count) include(even, read(start + i));
    if (const int64_t rest = count & (kLanes - 1))
      include(odd, read_some(start + count - rest, rest));
    return {min(even.low, odd.low), max(even.high, odd.high)};
  }

  // Neighbours share a group. The first `offset` values of the first block lie before `start`.
  JQ_INLINE void along_blocks(int64_t start, int64_t count, int64_t block, int64_t offset,
                              int32_t* low, int32_t* high) const {
    int64_t begin = 0;
    if (offset == 0 && block % kLanes == 0 && block <= kShortRow) {
      for (; begin + kLanes * block <= count; begin += kLanes * block) {
        of_short_blocks(start + begin, block, low, high);
        low += kLanes, high += kLanes;
      }
    }
    for (int64_t end = begin + block - offset; begin < count; begin = end, end += block) {
      const Bounds bounds = of_run(start + begin, min(end, count) - begin);
      *high = max(*high, reduce_max(bounds.high));
      if (!symmetric_) *low = min(*low, reduce_min(bounds.low));
      ++low, ++high;
    }
  }

  // One block for each lane. The quantizer that follows prefetches, while it waits on division.
  JQ_INLINE void of_short_blocks(int64_t start, int64_t block, int32_t* low, int32_t* high) const {
    I32 lows[kLanes], highs[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      Bounds bounds;
      for (const int64_t end = start + block; start < end; start += kLanes) {
        include(bounds, coder_.read(source_, data_, start));
      }
      lows[lane] = bounds.low, highs[lane] = bounds.high;
    }
    store(high, max(load<I32>(high), reduce_each(highs, [](I32 a, I32 b) { return max(a, b); })));
    if (!symmetric_)
      store(low, min(load<I32>(low), reduce_each(lows, [](I32 a, I32 b) { return min(a, b); })));
  }

  // Each column is a group.
  JQ_INLINE void down_rows(int64_t start, int64_t length, int64_t rows, int32_t* low,
                           int32_t* high) const {
    // A few rows at a time: more would evict each other when the row length is a power of two.
    constexpr int64_t kRowsAtOnce = 4;
    for (int64_t row = 0; row < rows; row += kRowsAtOnce) {
      const int64_t first = start + row * length,
                    last = start + min(row + kRowsAtOnce, rows) * length;
      for (int64_t i = 0; i < length; i += kLanes) {
        Bounds bounds = {load<I32>(low + i), load<I32>(high + i)};
        for (int64_t at = first + i; at < last; at += length) {
          include(bounds, i + kLanes <= length ? read(at) : read_some(at, length - i));
        }
        store(high + i, bounds.high);
        if (!symmetric_) store(low + i, bounds.low);
      }
    }
  }

  JQ_INLINE void down_short_rows(int64_t start, int64_t length, int64_t rows, int32_t* low,
                                 int32_t* high) const {
    const int64_t width = length * kLanes;
    int32_t lows[kShortRow * kLanes], highs[kShortRow * kLanes];
    for (int64_t i = 0; i < width; ++i) lows[i] = kNoLow, highs[i] = kNoHigh;
    down_rows(start, width, rows / kLanes, lows, highs);
    for (int64_t copy = 0; copy < width; copy += length) {
      for (int64_t i = 0; i < length; ++i) {
        low[i] = min(low[i], lows[copy + i]);
        high[i] = max(high[i], highs[copy + i]);
      }
    }
  }

  Coder coder_;
  const uint8_t* data_;
  Source source_;
  IsSymmetric symmetric_;
  int64_t end_;
};

}  // namespace

void find_extremes(const CalibrateJob& job, Range elements, Extremes extremes) {
  const auto find = [&](auto source, auto symmetric) {
    return Finder(job, source, symmetric, elements.end)
        .find(job.grouping, elements.begin, extremes);
  };
  const bool symmetric = job.rule == Rule::kSymmetric;
  const bool was_hot = if_hot<kF32, kBF16, kF16>(job.input.format.type, [&](auto source) {
    return symmetric ? find(source, Known<true>{}) : find(source, Known<false>{});
  });
  if (!was_hot) find(job.input.format.type, symmetric);
}

}  // namespace jaxquant::JQ_BUILD
