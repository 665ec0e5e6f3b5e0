// Quantizes the inputs of an integer product, if they are floats, and lays them out for its loop.

#include "kernels/formats/integers.h"
#include "kernels/products/integers.h"

namespace jaxquant::JQ_BUILD {
namespace {

constexpr int64_t kMaxCodes = 4 * kKCWords;  // In a KC or a step.

// One row, as signed bytes. For floats they are the codes of `quantize`, for symmetric int8, but a
// block with NaN or inf gets the scale NaN, which the row's results then show.
class Row {
 public:
  Row(const ProductJob& job, const IntegerInputs& prepared, int64_t row)
      : inputs_(job.inputs),
        coder_(job.inputs.format),
        length_(job.k),
        blocks_(quotient(job.k - 1, job.inputs.block) + 1),
        index_(job.prepared_rows.begin + row),
        is_ones_(row == prepared.row_of_ones()),
        scales_(reinterpret_cast<float*>(&prepared.header(row) + 1)),
        reciprocals_(scales_ + IntegerInputs::scales_bytes(job) / sizeof(float)) {
    if (is_ones_ || is_integer(inputs_.format.type)) {
      for (int64_t i = 0; i < blocks_; ++i)
        scales_[i] = inputs_.scales && !is_ones_ ? inputs_.scales[index_ * blocks_ + i] : 1;
    } else {
      with_source([&](auto type) { return calibrate(type); });
    }
    const bool is_huge =
        blocks_ == 1 ? __builtin_fabsf(scales_[0]) > kHugeScale : has_huge_scales();
    shrink_ = is_huge ? 1 / kHugeFactor : 1;
    IntegerInputs::Header& header = prepared.header(row);
    header.factor = is_huge ? kHugeFactor : 1, header.first_scale = scale(0);
  }

  float scale(int64_t block) const { return scales_[block] * shrink_; }
  F32 scales(const I32& blocks) const { return gather_adjacent(scales_, blocks) * shrink_; }

  uint32_t zero_point(int64_t block) const {
    if (is_ones_) return 0;
    const uint32_t given = inputs_.zero_points ? inputs_.zero_points[index_ * blocks_ + block] : 0;
    return given - (inputs_.format.type == kU8 ? 128 : 0);
  }

  // A vector of zeros follows them.
  JQ_INLINE void read(Range k, uint8_t* codes) const {
    const int64_t count = length_of(k);
    if (is_ones_) {
      std::memset(codes, 1, count);
    } else if (is_integer(inputs_.format.type)) {
      const uint32_t flip = inputs_.format.type == kU8 ? 0x80808080 : 0;
      const Padded& values = inputs_.values;
      const int64_t start = index_ * length_ + k.begin;
      for (int64_t i = 0; i < count; i += sizeof(U32))
        store(codes + i, load<U32>(readable_at(values, start + i)) ^ flip);
    } else {
      with_source([&](auto type) { return quantize(type, k, codes); });
    }
    store(codes + count, U32{});
  }

 private:
  // Unless there are tiny ones too, which could not be shrunk.
  bool has_huge_scales() const {
    I32 any_huge = {}, any_tiny = {};
    for (int64_t i = 0; i < blocks_; i += kLanes) {
      const F32 size = abs(first_lanes(load<F32>(scales_ + i), blocks_ - i));
      any_huge |= size > kHugeScale, any_tiny |= (size > 0) & (size < 0x1p-94f);
    }
    return any(any_huge) && !any(any_tiny);
  }

  template <class Body>
  JQ_INLINE void with_source(Body body) const {
    if (!if_hot<kF32, kBF16>(inputs_.format.type, body)) body(inputs_.format.type);
  }

  JQ_INLINE F32 values_at(Type type, int64_t element) const {
    return coder_.read(type, readable_at(inputs_.values, element * (bits_of(type) / 8)), 0);
  }

  // A block for each lane, so that one division serves them all.
  template <class Source>
  JQ_NOINLINE bool calibrate(Source type) const {
    const int64_t block = inputs_.block, end = (index_ + 1) * length_, width = bits_of(type) / 8;
    const Coder coder = coder_;
    const uint8_t* data = inputs_.values.data;
    for (int64_t first = 0, at = end - length_; first < blocks_; first += kLanes) {
      I32 highs[kLanes];
      for (I32& result : highs) {
        const int64_t stop = min(at + block, end);
        I32 high = {};
        for (; at + 2 * kLanes <= stop; at += 2 * kLanes) {
          for (int64_t byte = 0; byte < 2 * kLanes * width; byte += 64)
            prefetch(data, at * width + kStreamAhead + byte);
          high = max(high, max(magnitude_bits(coder.read(type, data, at)),
                               magnitude_bits(coder.read(type, data, at + kLanes))));
        }
        for (; at < stop; at += kLanes)
          high = max(high, magnitude_bits(first_lanes(values_at(type, at), end - at)));
        result = high;
      }
      const auto absmax = F32(reduce_each(highs, [](I32 a, I32 b) { return max(a, b); }));
      const F32 usable = absmax == 0 ? splat(1.0f) : max(absmax / 127.0f, splat(0x1p-126f));
      const F32 scale = I32(absmax) < kInfinityBits ? usable : F32(splat(kNanBits));
      store(scales_ + first, scale);
      store(reciprocals_ + first, 1.0f / scale);
    }
    return true;
  }

  template <class Source>
  JQ_NOINLINE bool quantize(Source type, Range k, uint8_t* codes) const {
    const Row row = *this;
    const bool divides = inputs_.formula == Formula::kDivide;
    const int64_t size = inputs_.block, start = index_ * length_;
    for (int64_t at = k.begin, block = quotient(at, size); at < k.end; ++block) {
      const F32 operand = splat((divides ? row.scales_ : row.reciprocals_)[block]);
      // A vector that runs into the next block is written over.
      const int64_t stop = min((block + 1) * size, k.end);
      for (; at < stop; at += kLanes) {
        const F32 x = row.values_at(type, start + at);
        const F32 v = zero_if_nan(divides ? x / operand : x * operand);
        // Adding 1.5 * 2^23 rounds to nearest even, and leaves the integer in the low bits.
        store_bytes<kLanes>(codes + (at - k.begin),
                            narrow(I32(clamp(v, splat(-128.0f), splat(127.0f)) + 0x1.8p23f)));
      }
      at = stop;
    }
    return true;
  }

  const Inputs& inputs_;
  Coder coder_;
  int64_t length_, blocks_, index_;
  bool is_ones_;
  float *scales_, *reciprocals_, shrink_;
};

// A vector of codes, with each run in the order in which `ByteLevels` gives its quads.
template <int kQuads>
JQ_INLINE U32 in_quads(const uint8_t* codes) {
  if constexpr (kQuads == 1) return load<U32>(codes);
  const I32 word = lane_numbers() & 3, first = word / kQuads * (4 * kQuads) + word % kQuads;
  return shuffle_bytes(load<U32>(codes), U32(first * 0x01010101 + kQuads * 0x03020100));
}

struct HalfSums {
  uint32_t low, high;  // Of the first two bytes of each quad, and of the last two.
};

// In each half of a lane, the sum of its two codes, and 256.
JQ_INLINE U16 pair_sums(U32 quads) {
  const auto bytes = U16(quads ^ 0x80808080);
  return (bytes & 0xff) + (bytes >> 8);
}

// From the `pair_sums` of `count` codes.
JQ_INLINE HalfSums half_sums(const uint8_t* pairs, int64_t count) {
  const auto eight = [&](int64_t i) JQ_INLINE_LAMBDA { return load<uint64_t>(pairs + i); };
  uint64_t sums = 0;
  int64_t i = 0;
  for (; i + 32 <= count; i += 32) sums += eight(i) + eight(i + 8) + eight(i + 16) + eight(i + 24);
  for (; i < count; i += 8) sums += eight(i);
  sums += sums >> 32;
  const auto excess = uint32_t(64 * count);
  return {uint16_t(sums) - excess, uint16_t(sums >> 16) - excess};
}

// The prepared row of ones has none.
float* block_sums_for(const ProductJob& job, const IntegerInputs& prepared, int64_t index) {
  const bool has_any = is_present(job.weights.offset) && index != prepared.row_of_ones();
  return has_any ? cleared_block_sums(job, index) : nullptr;
}

template <int kQuads, class Dot>
JQ_NOINLINE void pack_inputs(const ProductJob& job, const IntegerInputs& prepared, int64_t index,
                             uint32_t bias) {
  const Row row(job, prepared, index);
  const int64_t length = job.k, size = job.schedule.segment, depth = job.schedule.kc;
  float* block_sums = block_sums_for(job, prepared, index);
  const bool needs_sums =
      bias || is_present(job.weights.zero_point) || block_sums || Dot::kIsCentred;
  const int32_t highest_code = Dot::kIsCentred ? (1 << bits_of(job.weights.format.type)) - 1 : 0;
  const auto start_of = [&](uint32_t sum) JQ_INLINE_LAMBDA {
    return Dot::kIsCentred ? uint32_t(int32_t(sum) * highest_code / -2) : -bias * sum;
  };
  int64_t block = 0, block_end = job.inputs.block;
  for (int64_t first = 0, kc_index = 0; first < length; first += depth, ++kc_index) {
    alignas(U32) uint8_t codes[kMaxCodes + sizeof(U32)];
    const int64_t end = min(first + depth, length);
    row.read({first, end}, codes);
    uint32_t* words = prepared.packed(kc_index, index);
    for (int64_t q = 0; 4 * q < end - first; q += kLanes) {
      const U32 quads = in_quads<kQuads>(codes + 4 * q);
      store(codes + 4 * q, pair_sums(quads));
      U32 parts[Dot::kParts];
      as_words<Dot>(quads, parts);
      JQ_UNROLL for (int part = 0; part < Dot::kParts; ++part)
          store(words + q * Dot::kParts + part * kLanes, parts[part]);
    }
    Segment* segment = prepared.segments(kc_index, index);
    for (int64_t k = first; k < end; k += size) {
      if (k >= block_end) ++block, block_end += job.inputs.block;
      const auto [low, high] =
          needs_sums ? half_sums(codes + (k - first), min(size, (end - k + 15) & -16)) : HalfSums{};
      const uint32_t zero_point = row.zero_point(block);
      const uint32_t sum = low + high - zero_point * uint32_t(min(size, end - k));
      *segment++ = {Dot::start(start_of(low), start_of(high)),
                    -bias * (low + high) - start_of(low) - start_of(high), row.scale(block), sum,
                    zero_point};
      if (block_sums)
        block_sums[quotient(k, job.weights.k_block)] += float(int32_t(sum)) * row.scale(block);
    }
  }
}

template <int kQuads, class Dot>
JQ_NOINLINE void fill_steps(const ProductJob& job, const IntegerInputs& prepared, int64_t index,
                            uint32_t bias) {
  constexpr int kRun = 4 * kQuads;
  const Row row(job, prepared, index);
  auto* step = reinterpret_cast<IntegerStep<kQuads * Dot::kParts>*>(prepared.steps(index));
  BlockCursor of_weights({0, job.k}, job.weights.column_block, kRun),
      of_inputs({0, job.k}, job.inputs.block, kRun);
  float* block_sums = block_sums_for(job, prepared, index);
  for (int64_t first = 0; first < job.k; first += kMaxCodes) {
    alignas(U32) uint8_t codes[kMaxCodes + sizeof(U32)];
    const int64_t count = min(kMaxCodes, job.k - first);
    row.read({first, first + count}, codes);
    if (count < kMaxCodes) std::memset(codes + count, 0, kMaxCodes - count);
    for (int64_t k = 0; k < count; k += kRun * kLanes, ++step) {
      U32 quads[kQuads], sum = {};
      for (int i = 0; i < kQuads; ++i) quads[i] = in_quads<kQuads>(codes + k + i * sizeof(U32));
      deinterleave(quads);
      for (int i = 0; i < kQuads * Dot::kParts; ++i) {
        const int part = i % Dot::kParts;
        step->x[i] = Dot::inputs(quads[i / Dot::kParts], part);
        sum = Dot::add(sum, Dot::weights(splat(0x01010101u), part), step->x[i]);
      }
      step->sum = Dot::widened(sum);
      step->start = Dot::times(sum, -bias);
      step->blocks = of_weights.next();
      step->scale = row.scales(of_inputs.next());
      if (!block_sums) continue;
      const F32 sums = to_float(I32(step->sum)) * step->scale;
      for (int i = 0; i < kLanes; ++i) block_sums[step->blocks[i]] += sums[i];
    }
  }
}

void locate_runs(const ProductJob& job, const IntegerInputs& prepared, Range rows) {
  const Runs runs(job);
  const Padded& values = job.inputs.values;
  const int64_t* pixels = job.inputs.pixels;
  const int64_t length = pixels ? runs.length : job.k, whole = (length - 1) & -sizeof(U32);
  const U32 ones = splat(0x01010101u), bytes = U32(lane_numbers()) * 0x04040404 + 0x03020100;
  const U32 last_ones = U32(U8(bytes) < uint8_t(length - whole)) & ones;
  for (int64_t index = rows.begin; index < rows.end; ++index) {
    const Row row(job, prepared, index);
    auto* addresses = reinterpret_cast<const uint8_t**>(prepared.steps(index));
    uint8_t* own = prepared.steps(index) + runs.address_bytes();
    const int64_t first = (job.prepared_rows.begin + index) * runs.count;
    const uint32_t zero_point = row.zero_point(0);
    U32 sums = {};
    int64_t padded = 0;
    for (int64_t run = 0; run < runs.count; ++run) {
      const int64_t start = (pixels ? pixels[first + run] : first) * length;
      const auto add_up = [&](auto codes_at) JQ_INLINE_LAMBDA {
        U32 some = WideDot::add(U32{}, last_ones, load<U32>(codes_at(whole)));
        for (int64_t i = 0; i < whole; i += sizeof(U32))
          some = WideDot::add(some, ones, load<U32>(codes_at(i)));
        sums += some;
      };
      addresses[run] = own;
      if (start < 0) {
        padded += length;
      } else if (pixels || (job.inputs.format.type == kS8 && start + length < values.tail_begin)) {
        addresses[run] = values.data + start;
        add_up([&](int64_t i) { return readable_at(values, start + i); });
      } else {
        row.read({0, job.k}, own);
        add_up([&](int64_t i) { return own + i; });
      }
    }
    if (padded) std::memset(own, int(zero_point), length);
    IntegerInputs::Header& header = prepared.header(index);
    header.sum = reduce_add(sums) - zero_point * uint32_t(job.k - padded);
    header.zero_point = zero_point;
  }
}

}  // namespace

void prepare_integers(const ProductJob& job, Range rows) {
  const IntegerInputs prepared(job);
  if (kHasDirectLoop && job.schedule.loop == Loop::kDirect) return locate_runs(job, prepared, rows);
  const ByteDecoder decoder(job);
  // The row of ones comes with the last of the others.
  if (rows.end == prepared.row_of_ones() && inputs_have_zero_points(job)) ++rows.end;
  const auto fill_with = [&](auto fill) {
    for (int64_t row = rows.begin; row < rows.end; ++row)
      fill(job, prepared, row, decoder.mapping.bias);
  };
  if (job.schedule.loop == Loop::kStreamRows) {
    return decoder.dispatch<true>([&](auto levels, auto dot) {
      fill_with(fill_steps<decltype(levels)::kQuads, decltype(dot)>);
    });
  }
  decoder.dispatch_any([&](auto levels, auto dot) {
    using Dot = decltype(dot);
    // Down the rows of (K, N) weights, a quad is four neighbours.
    fill_with(job.weights.is_kn ? pack_inputs<1, Dot> : pack_inputs<decltype(levels)::kQuads, Dot>);
  });
}

}  // namespace jaxquant::JQ_BUILD
