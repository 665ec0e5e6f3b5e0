#include "kernels/convert/spread.h"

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

int64_t Spread::best_tile() const {
  if (parameter_.values.size <= 1 || parameter_.grouping.rank == 1) return kTile;
  int64_t period = last_axis(parameter_.grouping).length;
  while (period % kSlack) period *= 2;
  // Long enough to spread the cost of a tile, and short enough to stay in the first-level cache.
  return period <= kTile ? ceil_to(kTile / 4, period) : kTile;
}

View Spread::varying(int64_t start, int64_t count) {
  const auto [length, block] = last_axis(parameter_.grouping);
  const Position position = locate(parameter_.grouping, start);
  const int64_t end = position.column + count;
  if (end <= length) {
    if (block == 1)
      return {groups(position.row_group + position.column, count, true), View::kPerElement};
    const int64_t first = position.row_group + position.column / block,
                  offset = position.column % block;
    if (offset + count <= block) return repeated(first, 1, View::kUniform);
    if (offset == 0 && block >= kLanes && (block & (block - 1)) == 0) {
      const int shift = __builtin_ctzll(block);
      return repeated(first, ((count - 1) >> shift) + 1, shift);
    }
  }
  // Among rows with the same groups, it does not matter in which of them a tile starts.
  const bool within_such_rows = end <= position.rows_onwards * length;
  const int64_t key = within_such_rows ? start - position.rows_before * length : start;
  if (!expanded_.holds(key, count)) expand(start, count, expanded_.refill(key, count));
  return {expanded_.floats, View::kPerElement};
}

View Spread::repeated(int64_t first_group, int64_t count, int shift) {
  const float* values = groups(first_group, count, false);
  float* floats = expanded_.refill(Cache::kNoKey, count);
  for (int64_t i = 0; i < count; ++i) store(floats + i * kLanes, splat(values[i]));
  return {floats, shift};
}

// Whole vectors are written from left to right, each run covering what the last one overshot.
void Spread::expand(int64_t start, int64_t count, float* floats) {
  const auto [length, block] = last_axis(parameter_.grouping);
  for (int64_t done = 0, piece; done < count; done += piece) {
    const Position position = locate(parameter_.grouping, start + done);
    piece = min(length - position.column, count - done);
    const int64_t offset = position.column % block;
    const float* values = groups(position.row_group + position.column / block,
                                 ceil_div(offset + piece, block), block == 1);
    if (block == 1) {
      for (int64_t i = 0; i < piece; i += kLanes) store(floats + done + i, load<F32>(values + i));
      continue;
    }
    for (int64_t begin = 0, end = block - offset; begin < piece; begin = end, end += block) {
      const F32 value = splat(*values++);
      for (int64_t i = begin; i < min(end, piece); i += kLanes) store(floats + done + i, value);
    }
  }
}

View AffineSpread::product(View a, View b, int64_t count) {
  const int shift = min(a.shift, b.shift);
  for (int64_t i = 0; i <= (count - 1) >> shift; ++i) {
    store(products_ + i * kLanes, a.at(i << shift) * b.at(i << shift));
  }
  return {products_, shift};
}

}  // namespace jaxquant::JQ_BUILD
