// int8 inputs times weights with integer levels. The microkernel takes the inputs as signed bytes
// x, and the levels w as bytes u = w + bias. Over a segment of K, modulo 2^32,
//
//   sum (x - zx)(w - zw) = (sum x u - bias sum x) - zw sum (x - zx) - zx sum w
//
// That sum is scaled by the input's scale first, and then by the weights'. Their own product could
// overflow or vanish where the result does not.
#pragma once

#include "kernels/formats/unpack.h"
#include "kernels/products/microkernels/microkernel.h"
#include "kernels/products/offsets.h"
#include "kernels/products/streams.h"

namespace jaxquant::JQ_BUILD {

// A sum times a larger scale could overflow, so the factor is taken out of it until the end.
constexpr float kHugeScale = 0x1p96f, kHugeFactor = 0x1p32f;

// What is known of one segment of one input row.
struct Segment {
  // -bias sum x, as a `Dot` starts from it, and what a centred one leaves of it for the end.
  uint32_t start, rest;
  float scale;
  uint32_t sum, zero_point;  // sum (x - zx), and zx.
};

// From a `Dot`'s sum for a segment, to sum x w.
template <class Dot>
JQ_INLINE U32 finished(U32 sum, const Segment& x) {
  return Dot::kIsCentred ? Dot::widened(sum) + x.rest : Dot::widened(sum);
}

// The inputs for one load of (N, K) codes. Each lane's run is a segment.
template <int kWords>
struct IntegerStep {
  I32 blocks;
  U32 start, sum;
  F32 scale;
  U32 x[kWords];
};

// The prepared inputs: each row's scales, and then either packed words and their segments,
// or steps, or `Runs`.
// A last row of ones gives the sums of the weights.
class IntegerInputs {
 public:
  struct alignas(kMaxVectorBytes) Header {
    float factor;  // What the totals are multiplied by: 1 or kHugeFactor.
    float first_scale;
    uint32_t sum, zero_point;  // For the direct loop: those of a `Segment`, for all of K.
  };

  JQ_INLINE explicit IntegerInputs(const ProductJob& job)
      : data_(job.prepared),
        rows_(length_of(job.prepared_rows) + 1),
        header_bytes_(header_bytes(job)),
        body_bytes_(job.schedule.prepared_row_bytes - header_bytes_),
        kc_count_(quotient(job.k - 1, job.schedule.kc) + 1),
        segments_(quotient(job.schedule.kc, job.schedule.segment)) {}

  // For each row.
  static int64_t scales_bytes(const ProductJob& job) {
    return ceil_to((quotient(job.k - 1, job.inputs.block) + 1 + kLanes) * sizeof(float),
                   kMaxVectorBytes);
  }
  static int64_t header_bytes(const ProductJob& job) {
    return sizeof(Header) + 2 * scales_bytes(job);
  }
  int64_t step_bytes() const { return body_bytes_; }
  int64_t segments_in_kc() const { return segments_; }
  int64_t row_of_ones() const { return rows_ - 1; }

  // The row's scales follow it, and then their reciprocals.
  Header& header(int64_t row) const {
    return *reinterpret_cast<Header*>(data_ + row * header_bytes_);
  }
  uint8_t* steps(int64_t row) const { return data_ + rows_ * header_bytes_ + row * body_bytes_; }
  uint32_t* packed(int64_t index, int64_t row) const {
    return reinterpret_cast<uint32_t*>(steps(0)) + (index * rows_ + row) * kKCWords;
  }
  Segment* segments(int64_t index, int64_t row) const {
    return reinterpret_cast<Segment*>(packed(kc_count_, 0)) + (index * rows_ + row) * segments_;
  }

 private:
  uint8_t* data_;
  int64_t rows_, header_bytes_, body_bytes_, kc_count_, segments_;
};

// For the direct loop, a row's codes lie in *runs*: one for each pixel, or one in all. A prepared
// row has their addresses, and then room for one run: a copy of the codes, or the padding.
struct Runs {
  int64_t length, count;

  explicit Runs(const ProductJob& job)
      : length(job.inputs.pixels ? job.inputs.channels : ceil_to(job.k, 4)),
        count(job.inputs.pixels ? quotient(job.k, length) : 1) {}

  int64_t address_bytes() const { return ceil_to(count * sizeof(uint8_t*), kMaxVectorBytes); }
  int64_t row_bytes() const { return address_bytes() + (length / sizeof(U32) + 2) * sizeof(U32); }
};

// Other sets widen their inputs, or take them from lanes, so they need them packed.
constexpr bool kHasDirectLoop = kIsVector && WideDot::kParts == 1 && WideDot::kTakesUnsigned;

JQ_INLINE bool inputs_have_zero_points(const ProductJob& job) {
  return job.inputs.zero_points || job.inputs.format.type == kU8;
}

// If no scale changes along K and there is no offset, the totals stay integers to the end.
JQ_INLINE bool is_one_block(const ProductJob& job) {
  return job.inputs.block == job.k && job.weights.k_block == job.k &&
         !is_present(job.weights.offset);
}

// Adds a segment's sums of x u to a vector of totals. Without scales, those are integers.
JQ_INLINE void add_segment(U32 sums, const Segment& x, Staged staged, int64_t at, float* totals) {
  if (staged.zero_points) sums -= U32(to_int(load<F32>(staged.zero_points + at))) * x.sum;
  if (!staged.scales) return store(totals, load<U32>(totals) + sums);
  store(totals, multiply_add(to_float(I32(sums)) * x.scale, load<F32>(staged.scales + at),
                             load<F32>(totals)));
}

// From four rows of bytes, to a lane for each column with the four rows' bytes in it.
template <class Load>
JQ_INLINE void stack_rows(Load (&loads)[4]) {
  // Each zip stays within 16 bytes, so words first go to where it will find them.
  const I32 lane = lane_numbers(), source = (lane & 3) * (kLanes / 4) + (lane >> 2);
  rearrange(loads, [&](U32(&rows)[4]) JQ_INLINE_LAMBDA {
    JQ_UNROLL for (U32& row : rows) row = kLanes == 4 ? row : U32(permute(F32(row), source));
    zip_four(rows);
  });
}

// How this job's codes become bytes.
struct ByteDecoder {
  ByteMapping mapping;
  int bits;
  bool by_trellis, by_table, is_narrow, is_rectified;

  explicit ByteDecoder(const ProductJob& job);

  // Calls `body(levels, dot)`.
  template <bool kStreamsRows = false, class Body>
  JQ_INLINE void dispatch(Body body) const {
    const auto either = [&](auto levels) {
      is_narrow ? body(levels, NarrowDot{}) : body(levels, WideDot{});
    };
    if (by_trellis) {
      using Dot = std::conditional_t<kStreamsRows, SymmetricDot, WideDot>;
      return with_one_of<2, 3, 4>(bits,
                                  [&](auto width) { body(TrellisBytes<width>(mapping), Dot{}); });
    }
    if (by_table) {
      return with_one_of<1, 2, 3, 4>(bits,
                                     [&](auto width) { either(ByteLevels<width, true>(mapping)); });
    }
    if (bits == 4) return body(ByteLevels<4, false>(mapping), NarrowDot{});
    if (bits == 8) return body(ByteLevels<8, false>(mapping), WideDot{});
    with_one_of<5, 6>(bits, [&](auto width) {
      // A lane of a stream of rows sums just two quads, which fits.
      if constexpr (kStreamsRows) {
        body(LongRunLevels<width>(mapping), NarrowDot{});
      } else {
        body(ByteLevels<width, false>(mapping), MiddleDot{});
      }
    });
  }

  // The same, with the kind of `Dot` that only panels have.
  template <class Body>
  JQ_INLINE void dispatch_any(Body body) const {
    is_rectified ? body(ByteLevels<8, false>(mapping), RectifiedDot{}) : dispatch(body);
  }
};

void prepare_integers(const ProductJob& job, Range rows);
void multiply_integer_panels(const ProductJob& job, const Task& task, Scratch& scratch,
                             Totals totals);
void stream_integer_rows(const ProductJob& job, const Task& task, Scratch& scratch, Totals totals);
void stream_integer_columns(const ProductJob& job, const Task& task, Range part, Scratch& scratch,
                            Totals totals);

void pack_wide(const ByteDecoder& decoder, const Codes& codes, bool is_kn, const Panel& panel);
bool supports_direct(const ProductJob& job);
bool supports_pixels(const ProductJob& job);
Schedule schedule_direct(const ProductJob& job);
void multiply_direct(const ProductJob& job, const Task& task, Scratch& scratch);

bool supports_winograd(const ProductJob& job);
Schedule schedule_winograd(const ProductJob& job);
void prepare_winograd(const ProductJob& job, Range rows);
void multiply_winograd(const ProductJob& job, const Task& task, Scratch& scratch);

}  // namespace jaxquant::JQ_BUILD
