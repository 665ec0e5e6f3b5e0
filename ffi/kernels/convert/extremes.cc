// The extremes of each group. NaN and inf are left out, unless the job marks them.

#include "kernels/convert/groups.h"
#include "kernels/convert/strips.h"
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
        end_(end),
        largest_(job.marks_nonfinite ? INT32_MAX : kInfinityBits - 1),
        padding_(job.marks_nonfinite ? 0 : kNanBits) {}

  JQ_NOINLINE void find(const Grouping& grouping, int64_t start, Extremes extremes) const {
    const Finder self = *this;
    const auto [length, block] = last_axis(grouping);
    while (start < end_) {
      const Position position = locate(grouping, start);
      const auto [column_group, offset] = divide(position.column, block);
      const int64_t group = position.row_group + column_group - extremes.first;
      int32_t *low = extremes.low + group, *high = extremes.high + group;
      const int64_t count = min(length - position.column, end_ - start);
      int64_t rows =
          count == length ? min(position.rows_onwards, divide(end_ - start, length).quotient) : 1;
      if (block > 1) {
        for (int64_t row = 0; row < rows; ++row)
          self.along_blocks(start + row * count, count, block, offset, low, high);
      } else if (length < kShortRow && rows >= 4 * kLanes) {
        rows -= rows % kLanes;
        self.down_short_rows(start, length, rows, low, high);
      } else {
        self.down_rows(start, count, rows, low, high);
      }
      start += rows * count;
    }
  }

 private:
  struct Bounds {
    I32 low = splat(kNoLow), high = splat(kNoHigh);
  };

  JQ_INLINE I32 key_of(F32 v) const { return symmetric_ ? magnitude_bits(v) : order_key(v); }

  JQ_INLINE void include(Bounds& bounds, F32 v) const {
    const I32 magnitude = magnitude_bits(v), key = key_of(v);
    bounds.high = magnitude > largest_ ? bounds.high : max(bounds.high, key);
    if (!symmetric_) bounds.low = magnitude > largest_ ? bounds.low : min(bounds.low, key);
  }

  JQ_INLINE F32 read(int64_t start) const {
    prefetch(data_, (start + kTile) * (bits_of(source_) / 8));
    return coder_.read(source_, data_, start);
  }

  // Fewer than kLanes values, and padding after them.
  JQ_INLINE F32 read_some(int64_t start, int64_t count) const {
    const int width = bits_of(source_) / 8;
    const uint8_t* values = data_ + start * width;
    uint8_t padded[sizeof(F32)];
    if (start + kLanes > end_) {
      store(padded, F32{});
      values = static_cast<uint8_t*>(std::memcpy(padded, values, count * width));
    }
    return lane_numbers() < int32_t(count) ? coder_.read(source_, values, 0) : F32(splat(padding_));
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
        const bool was_finite = block == 32
                                    ? of_finite_blocks(start + begin, Known<32>{}, low, high)
                                    : of_finite_blocks(start + begin, block, low, high);
        if (!was_finite) break;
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

  // One block for each lane. It does nothing, and says so, unless all values are finite. The
  // quantizer that follows prefetches.
  template <class Length>
  JQ_NOINLINE bool of_finite_blocks(int64_t start, Length block, int32_t* low,
                                    int32_t* high) const {
    const auto key = [&](int64_t at)
                         JQ_INLINE_LAMBDA { return key_of(coder_.read(source_, data_, at)); };
    I32 lows[kLanes], highs[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      I32 least = key(start), most = least;
      for (int64_t i = kLanes; i < block; i += kLanes) {
        least = min(least, key(start + i)), most = max(most, key(start + i));
      }
      lows[lane] = least, highs[lane] = most, start += block;
    }
    const I32 most = reduce_each(highs, [](I32 a, I32 b) { return max(a, b); });
    const I32 least = symmetric_ ? most : reduce_each(lows, [](I32 a, I32 b) { return min(a, b); });
    if (any(max(most, ~least) >= kInfinityBits)) return false;
    store(high, max(load<I32>(high), most));
    if (!symmetric_) store(low, min(load<I32>(low), least));
    return true;
  }

  // Each column is a group.
  JQ_NOINLINE void down_rows(int64_t start, int64_t length, int64_t rows, int32_t* low,
                             int32_t* high) const {
    // A few rows at a time: more would evict each other when the row length is a power of two.
    constexpr int64_t kRowsAtOnce = 4;
    const Finder self = *this;
    for (int64_t row = 0; row < rows; row += kRowsAtOnce) {
      // To see the last row again changes nothing.
      int64_t starts[kRowsAtOnce];
      for (int r = 0; r < kRowsAtOnce; ++r) starts[r] = start + min(row + r, rows - 1) * length;
      for (int64_t i = 0; i < length; i += kLanes) {
        Bounds bounds = {load<I32>(low + i), load<I32>(high + i)};
        if (i + kLanes <= length) {
          JQ_UNROLL for (const int64_t at : starts) self.include(bounds, self.read(at + i));
        } else {
          for (const int64_t at : starts) include(bounds, read_some(at + i, length - i));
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
  int32_t largest_;  // The bits of the largest magnitude that counts.
  int32_t padding_;  // Changes no result: NaN is left out, and any scale's range holds 0.
};

}  // namespace

void find_extremes(const CalibrateJob& job, Range elements, Extremes extremes) {
  with_value_type(job.input.format.type, [&](auto source) {
    const auto find = [&](auto symmetric) {
      Finder(job, source, symmetric, elements.end).find(job.grouping, elements.begin, extremes);
    };
    job.rule == Rule::kSymmetric ? find(Known<true>{}) : find(Known<false>{});
  });
}

}  // namespace jaxquant::JQ_BUILD
