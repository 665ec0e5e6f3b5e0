#include "kernels/convert/broadcast.h"

namespace jaxquant::JQ_BUILD {
namespace {

template <class Source>
JQ_NOINLINE bool read_loop(const Format& format, Source source, const uint8_t* input, int64_t count,
                           float* floats) {
  const Coder coder(format);
  const int64_t rest = count % kLanes, whole = count - rest;
  for (int64_t i = 0; i < whole; i += kLanes) store(floats + i, coder.read(source, input, i));
  if (rest) {
    uint8_t padded[sizeof(F32)] = {};
    std::memcpy(padded, input + whole * bits_of(source) / 8, rest * bits_of(source) / 8);
    store(floats + whole, coder.read(source, padded, 0));
  }
  return true;
}

}  // namespace

void read_floats(const Stream& stream, int64_t first, int64_t count, float* floats) {
  const auto read = [&](auto source) {
    return read_loop(stream.format, source, address_of(stream, first), count, floats);
  };
  if (!if_hot<kF32, kF16, kBF16, kF8, kE8M0, kS8, kU8>(stream.format.type, read))
    read(stream.format.type);
}

int64_t Broadcaster::best_tile() const {
  if (parameter_.values.size <= 1 || parameter_.grouping.rank == 1) return kTile;
  int64_t period = last_axis(parameter_.grouping).length;
  while (period % kSlack) period *= 2;
  if (period > kTile) return kTile;
  // Long enough to spread the cost of a tile, and short enough to stay in the first-level cache.
  int64_t tile = ceil_to(kTile / 4, period);
  while ((tile < kTile / 2 || tile % kStrip) && 2 * tile <= kTile) tile *= 2;
  return tile;
}

View Broadcaster::varying(int64_t start, int64_t count) {
  const auto [length, block] = last_axis(parameter_.grouping);
  const Position position = locate(parameter_.grouping, start);
  const int64_t end = position.column + count;
  if (end <= length) {
    const auto [column_group, offset] = divide(position.column, block);
    const int64_t first = position.row_group + column_group;
    if (offset + count <= block) return uniform(first, count);
    if (offset == 0 && (block == 1 || block >= kLanes) && is_power_of_two(block)) {
      const int shift = __builtin_ctzll(block);
      const int64_t in_tile = ((count - 1) >> shift) + 1;
      return noted({groups(first, in_tile, count % kStrip || in_tile % kLanes), shift}, first,
                   count);
    }
  }
  // Among rows with the same groups, it does not matter in which of them a tile starts.
  const bool within_such_rows = end <= position.rows_onwards * length;
  const int64_t key = within_such_rows ? start - position.rows_before * length : start;
  if (!expanded_.holds(key, count)) expand(start, count, expanded_.refill(key, count));
  return noted({expanded_.floats, View::kPerElement}, ~key, count);
}

// Whole vectors are written from left to right, each run covering what the last one overshot.
void Broadcaster::expand(int64_t start, int64_t count, float* floats) {
  const auto [length, block] = last_axis(parameter_.grouping);
  for (int64_t done = 0, piece; done < count; done += piece) {
    const Position position = locate(parameter_.grouping, start + done);
    piece = min(length - position.column, count - done);
    const auto [column_group, offset] = divide(position.column, block);
    const float* values = groups(position.row_group + column_group,
                                 divide(offset + piece - 1, block).quotient + 1, false);
    if (block == 1) {
      std::memcpy(floats + done, values, piece * sizeof(float));
      continue;
    }
    for (int64_t begin = 0, end = block - offset; begin < piece; begin = end, end += block) {
      const F32 value = splat(*values++);
      for (int64_t i = begin; i < min(end, piece); i += kLanes) store(floats + done + i, value);
    }
  }
}

AffineView AffineBroadcaster::at(int64_t start, int64_t count) {
  View scale = scale_.at(start, count);
  if (const View factor = tensor_scale_.at(start, count)) {
    scale = combine(scale, factor, count, products_, [](F32 a, F32 b) { return a * b; });
  }
  return {scale, zero_point_.at(start, count)};
}

}  // namespace jaxquant::JQ_BUILD
