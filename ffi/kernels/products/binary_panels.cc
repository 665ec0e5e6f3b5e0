// Many rows of a binary product.
//
// A panel has a line for each four bits of K, with a byte for each output. The popcounts of a
// nibble of input with all 16 nibbles of weights make a table, so one byte shuffle counts for a
// whole vector of outputs. It does so for two rows, with the counts of each in half of the byte.

#include "kernels/products/binary.h"

namespace jaxquant::JQ_BUILD {
namespace {

constexpr int64_t kMaxSegment = 128;  // Its counts fit a byte.
constexpr int kAtOnce = 3;            // Half a byte holds the counts of so many nibbles.
constexpr int64_t kPanelDepth = 512;
// The scales of so much of K are decoded at once.
constexpr int64_t kScalesDepth = kStaged / kBinaryPanelWidth * kWordBits;
constexpr int kVectors = kBinaryPanelWidth / sizeof(U32);

// In vector v, byte j of lane l is that of output (4 v + j) kLanes + l.
using Line = U32[kVectors];

// counts[a + 16 b][w] is popcount(a ^ w) + 16 popcount(b ^ w). The last table is all zeros.
struct alignas(kMaxVectorBytes) Tables {
  uint8_t counts[257][16] = {};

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

// One segment of a row, prepared for whichever task pairs it with the next row.
struct Pair {
  uint16_t tables[kMaxSegment / 4 + kAtOnce - 1];  // Offsets in bytes.
  float scales[2];
};

Pair* pairs_of(const ProductJob& job, int64_t row) {
  return reinterpret_cast<Pair*>(job.prepared + row * job.schedule.prepared_row_bytes);
}

JQ_NOINLINE void pack(const ProductJob& job, Codes codes, Range k, int64_t output, Line* lines) {
  for (int v = 0; v < kVectors; ++v, output += 4 * kLanes) {
    for (int64_t first = k.begin; first < k.end; first += kWordBits * kLanes) {
      U32 words[4][kLanes];
      for (int j = 0; j < 4; ++j) {
        U32 rows[kLanes], buffer[kLanes];
        Column column = codes.column(output + j * kLanes, kLanes, first / 8, buffer);
        JQ_UNROLL for (U32& vector : rows) vector = load<U32>(column.next(kBinaryPanelWidth));
        transpose(rows);
        JQ_UNROLL for (int i = 0; i < kLanes; ++i) words[j][i] = rows[i];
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

// How many bits differ from each output's, for both rows. It reads up to two lines too many.
JQ_INLINE void count(const Line* lines, const Pair& pair, int64_t bits, Line (&counts)[2]) {
  U8 plain[kVectors] = {}, shifted[kVectors] = {};
  const uint16_t* table = pair.tables;
  const Line* end = lines + (bits + 3) / 4;
  _Pragma("GCC unroll 1") do {
    U32 tables[kAtOnce];
    JQ_UNROLL for (U32& some : tables) some =
        load_repeated(reinterpret_cast<const uint8_t*>(&kTables) + *table++);
    JQ_UNROLL for (int v = 0; v < kVectors; ++v) {
      U32 some = {};
      JQ_UNROLL for (int i = 0; i < kAtOnce; ++i) some += shuffle_bytes(tables[i], lines[i][v]);
      plain[v] += U8(some), shifted[v] += U8(U16(some) >> 4);
    }
  }
  while ((lines += kAtOnce) < end);
  // Modulo 256, a plain byte is a's count plus 16 times b's. A shifted one is b's count, and if it
  // is a low byte, plus 16 times a's count in the high one.
  JQ_UNROLL for (int v = 0; v < kVectors; ++v) {
    counts[1][v] = U32(shifted[v] - U8(U16(plain[v]) >> 4 & 0x00f0));
    counts[0][v] = U32(plain[v] - U8(counts[1][v] << 4 & ~kLowNibbles));
  }
}

// A segment of a panel, with a scale for each output.
struct Segment {
  const Line* lines;
  const float* scales;
  int64_t length;
};

// Where the sums of two rows lie, by micropanel.
struct Sums {
  float* micropanels[2][kBinaryPanelWidth / kMicropanelWidth];
};

// `to` becomes `from` plus the segment's products.
JQ_NOINLINE void add_segment(const Segment& segment, const Pair& pair, const Sums& from,
                             const Sums& to) {
  Line counts[2];
  count(segment.lines, pair, segment.length, counts);
  const float* scales = segment.scales;
  JQ_UNROLL for (int m = 0; m < 2; ++m) {
    const F32 scale = splat(pair.scales[m]);
    const F32 if_equal = float(segment.length) * scale, if_not = -2 * scale;
    const float* const sources[] = {from.micropanels[m][0], from.micropanels[m][1]};
    float* const targets[] = {to.micropanels[m][0], to.micropanels[m][1]};
    JQ_UNROLL for (int v = 0; v < kVectors; ++v) {
      JQ_UNROLL for (int j = 0; j < 4; ++j) {
        const int n = (4 * v + j) * kLanes, micropanel = n / kMicropanelWidth,
                  at = n % kMicropanelWidth;
        const F32 sum = multiply_add(to_float(byte_of_lanes(counts[m][v], j)), if_not, if_equal);
        store(targets[micropanel] + at,
              multiply_add(sum, load<F32>(scales + n), load<F32>(sources[micropanel] + at)));
      }
    }
  }
}

// There are many results for little work, so they must not wait for memory or be copied.
JQ_INLINE void prefetch_results(const ProductJob& job, const Task& task) {
  const int64_t width = bits_of(job.output.format.type) / 8;
  for (int64_t row = task.rows.begin; row < task.rows.end; ++row) {
    for (int64_t byte = 0; byte < kBinaryPanelWidth * width; byte += 64)
      prefetch(job.output.data, (row * job.n + task.outputs.begin) * width + byte);
  }
}

JQ_INLINE bool sums_are_results(const ProductJob& job, const Task& task) {
  return job.output.format.type == kF32 && has_blocks(job) && length_of(task.rows) == 2 &&
         length_of(task.outputs) == kBinaryPanelWidth;
}

JQ_INLINE Sums results_of(const ProductJob& job, const Task& task) {
  float* a =
      reinterpret_cast<float*>(job.output.data) + task.rows.begin * job.n + task.outputs.begin;
  return {{{a, a + kMicropanelWidth}, {a + job.n, a + job.n + kMicropanelWidth}}};
}

// For one panel's outputs.
void multiply(const ProductJob& job, const Task& task, Parameters& parameters, Scratch& scratch) {
  const int64_t block = job.weights.k_block, length = job.schedule.segment;
  Line* lines = reinterpret_cast<Line*>(scratch.panel);
  float ones[kBinaryPanelWidth], zeros[kMicropanelWidth] = {};
  for (float& one : ones) one = 1;
  const Sums nothing = {{{zeros, zeros}, {zeros, zeros}}};
  Staged staged = {};
  Range blocks = {};

  for (int64_t k = 0; k < job.k; k += kPanelDepth) {
    if (k % kScalesDepth == 0) {
      blocks = blocks_of({k, min(k + kScalesDepth, job.k)}, block);
      staged = parameters.by_output(blocks, task.outputs);
    }
    const int64_t end = min(k + kPanelDepth, job.k), count = ceil_div(end - k, length);
    pack(job, Codes(job.weights, task.matrix), {k, end}, task.outputs.begin, lines);
    std::memset(lines + ceil_to(end - k, kWordBits) / 4, 0, (kAtOnce - 1) * sizeof(Line));
    Segment segments[kPanelDepth / kWordBits];
    for (int64_t s = 0, at = k; s < count; ++s, at += length) {
      const float* scales = staged.scales + (quotient(at, block) - blocks.begin) * staged.stride;
      segments[s] = {lines + (at - k) / 4, has_blocks(job) ? scales : ones, min(length, end - at)};
    }

    const int64_t first_segment = quotient(k, length);
    for (int64_t row = task.rows.begin; row < task.rows.end; row += 2) {
      const Task two = {task.matrix, {row, min(row + 2, task.rows.end)}, task.outputs};
      const Pair* pairs = pairs_of(job, row - job.prepared_rows.begin) + first_segment;
      float* data = scratch.totals[0] + (row - task.rows.begin) * kBinaryPanelWidth;
      const Totals totals = {data, length_of(two.rows)};
      // A row past the end has its sums after those of the last.
      float* second = totals.rows == 2 ? totals.at(1, 0) : data + kBinaryPanelWidth;
      const int64_t micropanel = totals.at(0, kMicropanelWidth) - data;
      const Sums sums = {{{data, data + micropanel}, {second, second + micropanel}}};
      const bool ends = end == job.k, is_direct = ends && sums_are_results(job, two);
      if (ends) prefetch_results(job, two);
      for (int64_t s = 0; s < count; ++s) {
        add_segment(segments[s], pairs[s], k + s ? sums : nothing,
                    is_direct && s + 1 == count ? results_of(job, two) : sums);
      }
      if (ends && !is_direct)
        write_binary_results(job, two, totals, has_blocks(job) ? nullptr : staged.scales);
    }
  }
}

}  // namespace

Schedule schedule_binary_panels(const ProductJob& job) {
  int64_t segment = kMaxSegment;
  const auto cuts = [&](int64_t block) { return block < job.k && block % segment; };
  while (cuts(job.inputs.block) || cuts(job.weights.k_block)) segment /= 2;
  return {Loop::kBinary, segment, kPanelDepth, ceil_div(job.k, segment) * int64_t(sizeof(Pair)),
          job.k};
}

void prepare_binary_panels(const ProductJob& job, int64_t row) {
  const int64_t next = min(row + 1, length_of(job.prepared_rows) - 1);
  Pair* pair = pairs_of(job, row);
  for (int64_t first = 0; first < job.k; first += job.schedule.segment, ++pair) {
    pair->scales[0] = input_scale(job, row, first), pair->scales[1] = input_scale(job, next, first);
    uint16_t* table = pair->tables;
    for (int64_t k = first; k < min(first + job.schedule.segment, job.k); k += kWordBits) {
      const uint32_t a = input_word(job, row, k), b = input_word(job, next, k);
      JQ_UNROLL for (int shift = 0; shift < kWordBits; shift += 4) {
        *table++ = uint16_t(16 * ((a >> shift & 15) + 16 * (b >> shift & 15)));
      }
    }
    table[0] = table[1] = 16 * 256;
  }
}

void multiply_binary_panels(const ProductJob& job, const Task& task, Scratch& scratch) {
  Parameters parameters(job.weights, task.matrix, scratch);
  for (int64_t n = task.outputs.begin; n < task.outputs.end; n += kBinaryPanelWidth) {
    const Range outputs = {n, min(n + kBinaryPanelWidth, task.outputs.end)};
    multiply(job, {task.matrix, task.rows, outputs}, parameters, scratch);
  }
}

}  // namespace jaxquant::JQ_BUILD
