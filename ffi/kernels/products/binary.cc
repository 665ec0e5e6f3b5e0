// Bits that stand for -1 and 1, times (N, K) weights of the same kind. Over a segment of K,
//
//   sum x w = length - 2 popcount(x ^ w)
//
// A panel has a line for each four bits of K, with a byte for each output. The popcounts of a
// nibble of input with all 16 nibbles of weights make a table, so one byte shuffle counts for a
// whole vector of outputs. It does so for two rows, with the counts of each in half of the byte.

#include <initializer_list>

#include "kernels/products/driver.h"

namespace jaxquant::JQ_BUILD {
namespace {

constexpr int64_t kWordBits = 32;
constexpr int64_t kLongestSegment = 128;  // Its counts fit a byte.
constexpr int64_t kPanelDepth = 512;
// The scales of so much of K are decoded at once.
constexpr int64_t kStretch = kStaged / kBinaryPanelWidth * kWordBits;
constexpr int kVectors = kBinaryPanelWidth / sizeof(U32);
constexpr uint32_t kLowNibbles = 0x0f0f0f0f;

// In vector v, byte j of lane l is that of output (4 v + j) kLanes + l.
using Line = U32[kVectors];

// counts[a + 16 b][w] is popcount(a ^ w) + 16 popcount(b ^ w).
struct alignas(kWidestVector) Tables {
  uint8_t counts[256][16] = {};

  constexpr Tables() {
    for (int pair = 0; pair < 256; ++pair) {
      for (int w = 0; w < 16; ++w) {
        counts[pair][w] =
            uint8_t(__builtin_popcount(pair % 16 ^ w) + 16 * __builtin_popcount(pair / 16 ^ w));
      }
    }
  }
};
constexpr Tables kTables;

// Which bits of the word that begins at `k` lie within K. On both sides the others are cleared.
JQ_INLINE uint32_t bits_within(const ProductJob& job, int64_t k) {
  return job.k - k >= kWordBits ? ~0u : ~(~0u << (job.k - k));
}

// Without blocks, the totals are exact sums until they are scaled at the end.
bool is_one_block(const ProductJob& job) {
  return job.inputs.block == job.k && job.weights.k_block == job.k;
}

// A prepared row: its words, and then a scale for each segment.
uint32_t* words_of(const ProductJob& job, int64_t row) {
  return reinterpret_cast<uint32_t*>(job.prepared + row * job.schedule.prepared_row_bytes);
}
float* scales_of(const ProductJob& job, int64_t row) {
  return reinterpret_cast<float*>(words_of(job, row) + ceil_div(job.k, kWordBits));
}

Schedule schedule(const ProductJob& job) {
  int64_t segment = kLongestSegment;
  for (const int64_t block : {job.inputs.block, job.weights.k_block}) {
    while (block < job.k && block % segment) segment /= 2;
  }
  const int64_t words = ceil_div(job.k, kWordBits) + ceil_div(job.k, segment);
  return {Loop::kBinary, segment, kPanelDepth, words * int64_t(sizeof(uint32_t)), job.k};
}

void prepare(const ProductJob& job, Range rows) {
  const Inputs& inputs = job.inputs;
  const int64_t bytes = ceil_div(job.k, 8), blocks = ceil_div(job.k, inputs.block);
  const int64_t last = (job.k - 1) / kWordBits;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const int64_t index = job.prepared_rows.begin + row;
    uint32_t* words = words_of(job, row);
    std::memcpy(words, inputs.values.data + index * bytes, bytes);
    words[last] &= bits_within(job, last * kWordBits);
    float* scale = scales_of(job, row);
    for (int64_t k = 0; k < job.k; k += job.schedule.segment)
      *scale++ = is_one_block(job) ? 1 : inputs.scales[index * blocks + quotient(k, inputs.block)];
  }
}

JQ_NOINLINE void pack(const ProductJob& job, Codes codes, Range k, int64_t output, Line* lines) {
  for (int v = 0; v < kVectors; ++v, output += 4 * kLanes) {
    for (int64_t first = k.begin; first < k.end; first += kWordBits * kLanes) {
      U32 words[4][kLanes];
      for (int j = 0; j < 4; ++j) {
        U32 square[kLanes], spare[kLanes];
        Column column = codes.column(output + j * kLanes, kLanes, first / 8, spare);
        JQ_UNROLL for (U32& vector : square) vector = load<U32>(column.next(kBinaryPanelWidth));
        transpose(square);
        JQ_UNROLL for (int i = 0; i < kLanes; ++i) words[j][i] = square[i];
      }
      for (int64_t i = 0, at = first; i < kLanes && at < k.end; ++i, at += kWordBits) {
        U32 bytes[4];
        JQ_UNROLL for (int j = 0; j < 4; ++j) {
          bytes[j] = transpose_bytes(words[j][i] & bits_within(job, at));
        }
        zip_four(bytes);
        Line* line = lines + (at - k.begin) / 4;
        JQ_UNROLL for (int n = 0; n < 8; ++n) line[n][v] = bytes[n / 2] >> n % 2 * 4 & kLowNibbles;
      }
    }
  }
}

// How many bits of some words differ from each output's, for two rows.
JQ_INLINE void count(const Line* lines, const uint32_t* a, const uint32_t* b, int64_t words,
                     Line (&counts)[2]) {
  Line both = {}, second = {};
  _Pragma("GCC unroll 1") for (int64_t w = 0; w < words; ++w, lines += 8) {
    const uint32_t pairs[] = {(a[w] & kLowNibbles) | (b[w] & kLowNibbles) << 4,
                              (a[w] >> 4 & kLowNibbles) | (b[w] & ~kLowNibbles)};
    // Half a byte holds the counts of three nibbles.
    JQ_UNROLL for (int first = 0; first < 8; first += 3) {
      Line some = {};
      JQ_UNROLL for (int n = first; n < first + 3 - first / 6; ++n) {
        const U32 table = load_repeated(kTables.counts[pairs[n % 2] >> n / 2 * 8 & 0xff]);
        JQ_UNROLL for (int v = 0; v < kVectors; ++v) some[v] += shuffle_bytes(table, lines[n][v]);
      }
      JQ_UNROLL for (int v = 0; v < kVectors; ++v) {
        both[v] += some[v], second[v] += some[v] >> 4 & kLowNibbles;
        // Or the compiler would regroup these sums, and run out of registers.
        both[v] = in_register(both[v]), second[v] = in_register(second[v]);
      }
    }
  }
  JQ_UNROLL for (int v = 0; v < kVectors; ++v) {
    counts[0][v] = both[v] - (second[v] << 4), counts[1][v] = second[v];
  }
}

// A segment of a panel, with a scale for each output.
struct Segment {
  const Line* lines;
  const float* scales;
  int64_t index, first_word, length;
};

JQ_NOINLINE void add_segments(const ProductJob& job, const Segment* segments, const Segment* end,
                              int64_t first_row, Totals totals) {
  for (int64_t row = 0; row < totals.rows; row += 2) {
    const int64_t rows = min<int64_t>(totals.rows - row, 2);
    for (const Segment* segment = segments; segment < end; ++segment) {
      Line counts[2];
      count(segment->lines, words_of(job, first_row + row) + segment->first_word,
            words_of(job, first_row + row + rows - 1) + segment->first_word,
            ceil_div(segment->length, kWordBits), counts);
      const float* scales = segment->scales;
      for (int64_t m = 0; m < rows; ++m) {
        const float scale = scales_of(job, first_row + row + m)[segment->index];
        const F32 if_equal = splat(float(segment->length) * scale), each = splat(-2 * scale);
        float* sheets[] = {totals.at(row + m, 0), totals.at(row + m, kSheetWidth)};
        JQ_UNROLL for (int v = 0; v < kVectors; ++v) {
          JQ_UNROLL for (int j = 0; j < 4; ++j) {
            const int n = (4 * v + j) * kLanes;
            const F32 sum =
                multiply_add(to_float(I32(counts[m][v] >> 8 * j & 0xff)), each, if_equal);
            float* total = sheets[n / kSheetWidth] + n % kSheetWidth;
            store(total, multiply_add(sum, load<F32>(scales + n), load<F32>(total)));
          }
        }
      }
    }
  }
}

void multiply(const ProductJob& job, const Task& task, Scratch& scratch) {
  const int64_t outputs = length_of(task.outputs), block = job.weights.k_block;
  const Range whole_panels = {0, ceil_to(outputs, kBinaryPanelWidth)};
  const Totals totals = Totals::cleared(scratch.totals[0], {task.matrix, task.rows, whole_panels});
  const Codes codes(job.weights, task.matrix);
  Parameters parameters(job.weights, task.matrix, scratch);
  Line* lines = reinterpret_cast<Line*>(scratch.panel);
  float ones[kBinaryPanelWidth];
  for (float& one : ones) one = 1;

  for (int64_t n = 0; n < outputs; n += kBinaryPanelWidth) {
    const int64_t output = task.outputs.begin + n;
    Staged staged = {ones, nullptr, 0};
    Range blocks = {};
    for (int64_t k = 0; k < job.k; k += kPanelDepth) {
      if (k % kStretch == 0 && !is_one_block(job)) {
        blocks = blocks_of({k, min(k + kStretch, job.k)}, block);
        staged = parameters.by_output(blocks,
                                      {output, min(output + kBinaryPanelWidth, task.outputs.end)});
      }
      const int64_t end = min(k + kPanelDepth, job.k), length = job.schedule.segment;
      pack(job, codes, {k, end}, output, lines);
      Segment segments[kPanelDepth / kWordBits], *segment = segments;
      for (int64_t at = k; at < end; at += length) {
        *segment++ = {lines + (at - k) / 4,
                      staged.scales + (quotient(at, block) - blocks.begin) * staged.stride,
                      quotient(at, length), at / kWordBits, min(length, end - at)};
      }
      add_segments(job, segments, segment, task.rows.begin - job.prepared_rows.begin,
                   {totals.at(0, n), totals.rows});
    }
  }

  const float* scales =
      is_one_block(job) ? parameters.by_output({0, 1}, task.outputs).scales : nullptr;
  const float* row_scales = job.inputs.scales + task.rows.begin;
  write_results(job, task, totals, [&](int64_t row, int64_t n, F32 total) JQ_INLINE_LAMBDA {
    return scales ? total * row_scales[row] * load<F32>(scales + n) : total;
  });
}

}  // namespace

extern const ProductKernels kBinaryProduct;
const ProductKernels kBinaryProduct = {schedule, prepare, nullptr, multiply, nullptr};

}  // namespace jaxquant::JQ_BUILD
