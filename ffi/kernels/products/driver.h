// The loop nest that float and integer products share. It is that of BLIS, except that only the
// weights are packed inside it: the inputs were packed for all tasks beforehand.
//
//   for each *panel* of weights                 unpack it into the second-level cache
//     for each KC of K in the panel
//       for each *micropanel* of 64 outputs     KC x 64, half of a first-level cache
//         for each MR rows of inputs
//           for each NR outputs                 the microkernel sums an MR x NR *tile* in registers
//
// Packed operands are made of 32-bit *words*, which hold one float or several small integers along
// K. KC is at most 64 words, and a micropanel has a *line* of outputs for each.
//
//   packed inputs                   a micropanel                totals
//   KC 0  row 0: word 0 ... 63      line 0: output 0 ... 63     row 0: output  0 ...  63
//         row 1: word 0 ... 63      line 1: output 0 ... 63     row 1: output  0 ...  63
//   KC 1  row 0: ...                ...                         row 0: output 64 ... 127
#pragma once

#include "kernels/products/parameters.h"

namespace jaxquant::JQ_BUILD {

constexpr int64_t kKCWords = 64;
// A panel is long in the direction in which the weights are stored.
constexpr int64_t kPanelLength = 256;
// More rows of (K, N) weights than this evict each other when their length is a power of two.
constexpr int64_t kStreamedRows = 32;

// A task's sums. Rows and outputs count from its first.
struct Totals {
  float* data;
  int64_t rows;

  float* at(int64_t row, uint64_t output) const {
    return data + (output / kMicropanelWidth * rows + row) * kMicropanelWidth +
           output % kMicropanelWidth;
  }

  static Totals cleared(float* data, const Task& task) {
    const int64_t rows = length_of(task.rows);
    std::memset(data, 0, rows * ceil_to(length_of(task.outputs), kMicropanelWidth) * sizeof(float));
    return {data, rows};
  }
};

struct Panel {
  Range k, outputs;
  uint32_t* words;
  int64_t micropanel_words;

  uint32_t* at(int64_t line, uint64_t output) const {
    return words + output / kMicropanelWidth * micropanel_words + line * kMicropanelWidth +
           output % kMicropanelWidth;
  }
};

// Up to KC x 64 weights of a panel.
struct Micropanel {
  Range k;
  int64_t kc_index, offset;       // Which KC of the inputs, and how far into it `k` begins.
  int64_t first_output, outputs;  // Counted from the panel's first.
};

// A vector of codes from each of some rows.
struct Column {
  const uint8_t* at;
  int64_t stride;

  JQ_INLINE const uint8_t* next() { return (at += stride) - stride; }
  // It also fetches the one that lies so many rows on.
  JQ_INLINE const uint8_t* next(int64_t rows_ahead) {
    prefetch(at, rows_ahead * stride);
    return next();
  }
};

// Prefetches the same bytes of one row after another. A loop that reads down the columns has it run
// ahead, since memory is several times faster along the rows.
struct RowPrefetcher {
  const uint8_t* data;
  int64_t row, width, stride, byte = 0;

  JQ_INLINE void fetch(int64_t bytes) {
    JQ_UNROLL for (int64_t line = 0; line < bytes; line += 64) prefetch(data, row + byte + line);
    byte += bytes;
    if (byte >= width) byte = 0, row += stride;
  }
};

// The stored codes of one matrix.
class Codes {
 public:
  JQ_INLINE Codes(const Weights& weights, int64_t matrix)
      : buffer_(weights.codes),
        origin_(offset_of(weights.matrices, matrix)),
        stride_(weights.row_stride),
        last_row_(weights.rows - 1) {}

  // A row past the end, whose results will not count, is the last one again.
  JQ_INLINE int64_t start_of(int64_t row) const { return origin_ + min(row, last_row_) * stride_; }
  JQ_INLINE const uint8_t* at(int64_t byte) const { return readable_at(buffer_, byte); }
  // For how many bytes from `byte` on vectors can be read in place.
  JQ_INLINE int64_t room_after(int64_t byte) const { return buffer_.tail_begin - byte; }

  JQ_INLINE RowPrefetcher prefetcher(int64_t row, Range bytes) const {
    return {buffer_.data, start_of(row) + bytes.begin, length_of(bytes), stride_};
  }

  // `count` rows from `row` on, at `byte` of each. At the edges they are copied to `buffer`.
  JQ_INLINE Column column(int64_t row, int64_t count, int64_t byte, U32* buffer) const {
    const int64_t last = row + count - 1;
    if (__builtin_expect(last <= last_row_ && room_after(start_of(last) + byte) > 0, true))
      return {buffer_.data + start_of(row) + byte, stride_};
    _Pragma("GCC unroll 1") for (int64_t i = 0; i < count; ++i) {
      buffer[i] = load<U32>(at(start_of(row + i) + byte));
    }
    return {reinterpret_cast<const uint8_t*>(buffer), sizeof(U32)};
  }

 private:
  const Padded& buffer_;
  int64_t origin_, stride_, last_row_;
};

// Prefetches weights a few lines at a time, between calls of the microkernel. All at once, as they
// are packed, they would fill the processor's queue of misses, and it would wait.
class NextPanel {
 public:
  // In `steps` calls, it fetches the codes of these `outputs`, from row `k` on if they are (K, N).
  NextPanel(const ProductJob& job, const Codes& codes, Range outputs, int64_t k, int64_t steps) {
    const bool is_kn = job.weights.is_kn;
    const int bits = bits_of(job.weights.format.type);
    const Range columns = is_kn ? outputs : Range{0, job.k};
    const Range bytes = {columns.begin * bits / 8, ceil_div(columns.end * bits, 8)};
    rows_ = codes.prefetcher(is_kn ? k : outputs.begin, bytes);
    lines_ = ceil_div((is_kn ? job.k : length_of(outputs)) * ceil_div(length_of(bytes), 64), steps);
  }

  JQ_INLINE void fetch() {
    for (int64_t i = 0; i < lines_; ++i) rows_.fetch(64);
  }

 private:
  RowPrefetcher rows_;
  int64_t lines_;
};

// `Product` packs a panel, and has a microkernel for up to kMR rows. kPerWord of K make a word.
template <class Product>
JQ_INLINE void multiply_by_panels(const ProductJob& job, const Task& task, Product& product,
                                  uint32_t* words, Totals totals) {
  const int64_t kc = job.schedule.kc, first_row = task.rows.begin - job.prepared_rows.begin;
  const bool is_kn = job.weights.is_kn;
  const int64_t width = is_kn ? kPanelLength : kMicropanelWidth;
  const int64_t depth = !is_kn              ? kPanelLength / (kKCWords * Product::kPerWord) * kc
                        : job.m <= kFewRows ? job.schedule.segment
                                            : kc;
  // Next come the outputs of the following task, or for (K, N) weights the following rows.
  const int64_t outputs = length_of(task.outputs), shift = is_kn ? 0 : outputs;
  NextPanel next(job, Codes(job.weights, task.matrix),
                 {task.outputs.begin + shift, task.outputs.end + shift}, depth,
                 ceil_div(job.k, min(kc, depth)) * ceil_div(outputs, kMicropanelWidth) *
                     ceil_div(totals.rows, Product::kMR));
  for (int64_t k = 0; k < job.k; k += depth) {
    const int64_t first_kc = quotient(k, kc);
    for (int64_t n = task.outputs.begin; n < task.outputs.end; n += width) {
      const Panel panel = {{k, min(k + depth, job.k)},
                           {n, min(n + width, task.outputs.end)},
                           words,
                           depth / Product::kPerWord * kMicropanelWidth};
      product.pack(panel);
      for (int64_t index = first_kc; index * kc < panel.k.end; ++index) {
        const Range part = {max(k, index * kc), min((index + 1) * kc, panel.k.end)};
        for (int64_t first = 0; first < length_of(panel.outputs); first += kMicropanelWidth) {
          const Micropanel micropanel = {part, index, part.begin - index * kc, first,
                                         min(kMicropanelWidth, length_of(panel.outputs) - first)};
          auto kernel = product.microkernel_for(panel, micropanel);
          for (int64_t row = 0; row < totals.rows; row += Product::kMR) {
            next.fetch();
            with_count<Product::kMR>(totals.rows - row, [&](auto rows) JQ_INLINE_LAMBDA {
              kernel.template multiply<rows>(first_row + row,
                                             totals.at(row, n - task.outputs.begin + first));
            });
          }
        }
      }
    }
  }
}

// Writes the first `count` lanes, or all, in the result's type.
template <class Target>
JQ_INLINE void write_vector(const Coder& writer, Target type, uint8_t* target, F32 results,
                            int64_t count) {
  uint8_t padded[sizeof(F32)];
  uint8_t* whole = count >= kLanes ? target : padded;
  type == kS32 ? store(whole, results) : writer.write(type, whole, 0, results);
  if (count < kLanes) std::memcpy(target, padded, count * (bits_of(type) / 8));
}

// Writes `finish(row, output, total)` for every vector of a task's totals.
template <class Finish>
JQ_INLINE void write_results(const ProductJob& job, const Task& task, Totals totals,
                             Finish finish) {
  constexpr int64_t kRowsAhead = 8;
  const Coder writer(job.output.format);
  const auto as = [&](auto type) JQ_INLINE_LAMBDA {
    const int64_t outputs = length_of(task.outputs), width = bits_of(type) / 8;
    for (int64_t row = 0; row < totals.rows; ++row) {
      uint8_t* results =
          job.output.data + ((task.rows.begin + row) * job.n + task.outputs.begin) * width;
      for (int64_t n = 0; n < outputs; n += kLanes) {
        prefetch(results, (kRowsAhead * job.n + n) * width);
        const F32 result = finish(row, n, load<F32>(totals.at(row, n)));
        write_vector(writer, type, results + n * width, result, outputs - n);
      }
    }
    return true;
  };
  if (!if_hot<kF32>(job.output.format.type, as)) as(job.output.format.type);
}

}  // namespace jaxquant::JQ_BUILD
