// Products of integer codes. With x and w shifted into the ranges that `dot4` takes, and their zero
// points shifted along, a block's sum is exact modulo 2^32:
//
//   sum (x - zx)(w - zw) = sum x w - zw sum (x - zx) - zx sum w

#include "kernels/products/integer_few_rows.h"
#include "kernels/products/integer_tiles.h"

namespace jaxquant::JQ_BUILD {
namespace {

constexpr int kRows = 4;
constexpr int64_t kTileWords = kLongSide * kShortSide / 4;
constexpr int64_t kSumsStride = kNarrowPanel + 16;
static_assert(kPanelRows * kSumsStride + 3 * kTileWords <= kScratchFloats);

int32_t input_offset(const IntegerMatmulJob& job) {
  return job.input.format.type == kU8 ? -128 : 0;
}

int32_t input_zero_point(const IntegerMatmulJob& job, int64_t row, int64_t block) {
  const Stream& stored = job.input_zero_point;
  if (!stored.data) return input_offset(job);
  const uint8_t* p = address_of(stored, row * job.blocks + block);
  const Type type = stored.format.type;
  return int32_t(uint32_t(input_offset(job)) + (type == kS8   ? int8_t(*p)
                                                : type == kU8 ? *p
                                                              : load<uint32_t>(p)));
}

constexpr int even_term_first(int i) { return i % 4 * 2 + i / 4; }

void prepare_inputs(const IntegerMatmulJob& job, Range rows) {
  const int64_t terms = job.shape.terms;
  const uint64_t flip = input_offset(job) ? 0x8080808080808080 : 0;
  const bool reorder = has_even_terms_first(job);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const bool is_ones = row == job.rows;
    const uint8_t* codes = job.input.data + row * terms;
    int8_t* prepared = job.prepared + row * job.prepared_stride;
    uint32_t* running = job.running_sums + row * job.sums_stride;
    uint32_t sum = *running++ = 0;
    for (int64_t k = 0, block = 0; k < terms; ++block) {
      const uint32_t zero_point = is_ones ? 0 : input_zero_point(job, row, block);
      for (const int64_t end = min(k + job.block, terms); k < end; k += 8) {
        const int count = int(min<int64_t>(8, terms - k));
        uint64_t word = 0x0101010101010101 ^ flip;
        if (!is_ones)
          count == 8 ? std::memcpy(&word, codes + k, 8) : std::memcpy(&word, codes + k, count);
        word = (word ^ flip) << (64 - 8 * count) >> (64 - 8 * count);

        // Sums the bytes as unsigned numbers that are each 128 too large.
        const uint64_t biased = word ^ 0x8080808080808080, kEven = 0x00ff00ff00ff00ff;
        const uint64_t total =
            ((biased & kEven) + (biased >> 8 & kEven)) * 0x0001000100010001 >> 48;
        *running++ = sum += uint32_t(total) - 8 * 128 - count * zero_point;
        if (reorder) {
          const auto bytes = Bytes(ByteOctets{word});
          word = ByteOctets(shuffle<even_term_first>(bytes, bytes))[0];
        }
        store(prepared + k, word);
      }
    }
  }
}

// The terms that lie in both one block and one tile, for one strip of outputs.
struct Segment {
  const uint32_t *weights, *scales, *zero_points;
  int64_t block;
  Range octets;  // Of the terms, in eights.
};

template <int kUsedRows, bool kSmall>
JQ_INLINE void add_dots(const IntegerMatmulJob& job, const Segment& segment, int64_t row,
                        U32 (&sums)[kUsedRows][kStripVectors]) {
  const int8_t* inputs = job.prepared + row * job.prepared_stride;
  const uint32_t* weights = segment.weights;
  for (int64_t k = segment.octets.begin * 8; k < segment.octets.end * 8;
       k += 4, weights += kStrip) {
    JQ_UNROLL for (int m = 0; m < kUsedRows; ++m) {
      const U32 x = splat(load<uint32_t>(inputs + m * job.prepared_stride + k));
      JQ_UNROLL for (int v = 0; v < kStripVectors; ++v) sums[m][v] =
          dot4<kSmall>(sums[m][v], load<U32>(weights + v * kLanes), x);
    }
  }
}

// Adds a segment to `totals`: as integers if there is one block, and otherwise scaled.
template <int kUsedRows, bool kSmall>
JQ_INLINE void accumulate(const IntegerMatmulJob& job, const Segment& segment, int64_t row,
                          const U32* weight_sums, float* totals) {
  const uint32_t offset = weight_offset(job.weights.format.type);
  U32 sums[kUsedRows][kStripVectors];
  JQ_UNROLL for (int m = 0; m < kUsedRows; ++m) {
    const uint32_t* running = job.running_sums + (row + m) * job.sums_stride;
    const uint32_t negated_input_sum = running[segment.octets.begin] - running[segment.octets.end];
    JQ_UNROLL for (int v = 0; v < kStripVectors; ++v) sums[m][v] =
        splat(offset * negated_input_sum);
    if (segment.zero_points) {
      JQ_UNROLL for (int v = 0; v < kStripVectors; ++v) sums[m][v] +=
          load<U32>(segment.zero_points + v * kLanes) * negated_input_sum;
    }
    if (weight_sums) {
      const uint32_t zero_point = input_zero_point(job, row + m, segment.block);
      JQ_UNROLL for (int v = 0; v < kStripVectors; ++v) sums[m][v] -= weight_sums[v] * zero_point;
    }
  }
  add_dots<kUsedRows, kSmall>(job, segment, row, sums);

  JQ_UNROLL for (int m = 0; m < kUsedRows; ++m) {
    float* total = totals + m * kSumsStride;
    if (job.blocks == 1) {
      JQ_UNROLL for (int v = 0; v < kStripVectors; ++v)
          store(total + v * kLanes, load<U32>(total + v * kLanes) + sums[m][v]);
      continue;
    }
    const float input_scale =
        load<float>(job.input_scale.data + 4 * ((row + m) * job.blocks + segment.block));
    JQ_UNROLL for (int v = 0; v < kStripVectors; ++v) {
      const F32 scale = load<F32>(segment.scales + v * kLanes) * input_scale;
      store(total + v * kLanes,
            multiply_add(to_float(I32(sums[m][v])), scale, load<F32>(total + v * kLanes)));
    }
  }
}

struct Tile {
  TileShape shape;
  Strips weights, scales, zero_points;
};

template <bool kSmall>
JQ_NOINLINE void multiply_tile(const IntegerMatmulJob& shared, const Tile& tile, Range rows,
                               float* totals) {
  const IntegerMatmulJob job = shared;
  const Range terms = tile.shape.terms;
  const bool needs_weight_sums = job.input_zero_point.data || input_offset(job);
  const int64_t first_block = terms.begin / job.block;
  for (int64_t n = 0; n < tile.shape.outputs.end - tile.shape.outputs.begin; n += kStrip) {
    for (int64_t k = terms.begin, block = first_block, end; k < terms.end; k = end, ++block) {
      end = min((block + 1) * job.block, terms.end);
      const Segment segment = {
          tile.weights.at((k - terms.begin) >> 2, n),
          tile.scales.at(block - first_block, n),
          job.zero_point.data ? tile.zero_points.at(block - first_block, n) : nullptr,
          block,
          {k >> 3, (end + 7) >> 3}};
      U32 weight_sums[1][kStripVectors];
      if (needs_weight_sums) {
        JQ_UNROLL for (U32& sum : weight_sums[0]) sum = U32{};
        add_dots<1, kSmall>(job, segment, job.rows, weight_sums);
      }
      for (int64_t row = rows.begin; row < rows.end; row += kRows) {
        with_count<kRows>(rows.end - row, [&](auto used) JQ_INLINE_LAMBDA {
          accumulate<used, kSmall>(job, segment, row, needs_weight_sums ? weight_sums[0] : nullptr,
                                   totals + (row - rows.begin) * kSumsStride + n);
        });
      }
    }
  }
}

void write_results(const IntegerMatmulJob& job, const Panel& panel, float* totals) {
  const int64_t outputs = panel.outputs.end - panel.outputs.begin;
  for (int64_t row = panel.rows.begin; row < panel.rows.end; ++row, totals += kSumsStride) {
    if (job.blocks == 1 && job.scale.data) {
      const float input_scale = load<float>(address_of(job.input_scale, row));
      const uint8_t* scales =
          address_of(job.scale, panel.matrix * job.shape.outputs + panel.outputs.begin);
      for (int64_t n = 0; n < outputs; ++n)
        totals[n] = float(load<int32_t>(totals + n)) * (input_scale * load<float>(scales + 4 * n));
    }
    std::memcpy(address_of(job.output, row * job.shape.outputs + panel.outputs.begin), totals,
                outputs * sizeof(float));
  }
}

void multiply_by_tiles(const IntegerMatmulJob& job, const Panel& panel, float* scratch) {
  const int64_t tile_terms = job.shape.sums_rows ? kShortSide : kLongSide;
  const int64_t tile_outputs = job.shape.sums_rows ? kLongSide : kShortSide;
  const auto strips = [&](int i) {
    return Strips{reinterpret_cast<uint32_t*>(scratch) + i * kTileWords, tile_terms / 4};
  };
  float* totals = scratch + 3 * kTileWords;
  std::memset(totals, 0, (panel.rows.end - panel.rows.begin) * kSumsStride * sizeof(float));
  const bool is_small = bits_of(job.weights.format.type) == 4;

  for (int64_t n = panel.outputs.begin; n < panel.outputs.end; n += tile_outputs) {
    for (int64_t k = 0; k < job.shape.terms; k += tile_terms) {
      const TileShape shape = {panel.matrix,
                               {k, min(k + tile_terms, job.shape.terms)},
                               {n, min(n + tile_outputs, panel.outputs.end)}};
      const Tile tile = {shape, strips(0), strips(1), strips(2)};
      (is_small ? pack_weights<4> : pack_weights<8>)(job, shape, tile.weights);
      if (job.blocks > 1) pack_parameter(job, job.scale, Known<kF32>{}, shape, tile.scales);
      if (job.zero_point.data)
        pack_parameter(job, job.zero_point, job.zero_point.format.type, shape, tile.zero_points);
      (is_small ? multiply_tile<true> : multiply_tile<false>)(job, tile, panel.rows,
                                                              totals + (n - panel.outputs.begin));
    }
  }
  write_results(job, panel, totals);
}

void multiply_panel(const IntegerMatmulJob& job, const Panel& panel, float* scratch) {
  if (suits_row_by_row(job, panel)) {
    for (int64_t row = panel.rows.begin; row < panel.rows.end; ++row) {
      const RowProduct product(job, panel, row);
      job.shape.sums_rows ? product.along_outputs() : product.along_terms(scratch);
    }
    return;
  }
  for (int64_t n = panel.outputs.begin; n < panel.outputs.end; n += kNarrowPanel) {
    const Range outputs = {n, min(n + kNarrowPanel, panel.outputs.end)};
    multiply_by_tiles(job, {panel.rows, outputs, panel.matrix}, scratch);
  }
}

}  // namespace

extern const IntegerKernels kIntegerKernels;
const IntegerKernels kIntegerKernels = {prepare_inputs, multiply_panel};

}  // namespace jaxquant::JQ_BUILD
