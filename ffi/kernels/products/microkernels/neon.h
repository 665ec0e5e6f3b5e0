// NEON: plain, with the dot product, and with i8mm. The register tile, MR x NR, is 4 x 16.
// microkernel.h describes the members.
#pragma once

namespace jaxquant::JQ_BUILD {

template <class Dot>
struct NeonDot : QuadDot<Dot> {
  static constexpr int kMR = 4, kNRVectors = 4;
  static constexpr bool kTakesUnsigned = false;
};

#ifdef __ARM_FEATURE_DOTPROD

struct WideDot : NeonDot<WideDot> {
  static JQ_INLINE U32 add(U32 sum, U32 w, U32 x) {
    return U32(vdotq_s32(int32x4_t(sum), int8x16_t(w), int8x16_t(x)));
  }

  template <int kRows, int kVectors>
  static JQ_INLINE void add_quads(const uint32_t* weights, const uint32_t* inputs, int64_t quads,
                                  U32 (&sums)[kRows][kVectors]) {
#ifdef __ARM_FEATURE_MATMUL_INT8
    if constexpr (kRows % 2 == 0) return add_by_matrices(weights, inputs, quads, sums);
#endif
    // `sdot` can take its input from a lane, so one load serves two quads.
    _Pragma("GCC unroll 1") for (int64_t q = 0; q < quads;
                                 q += 2, weights += 2 * kMicropanelWidth) {
      int8x8_t x[kRows];
      JQ_UNROLL for (int m = 0; m < kRows; ++m) x[m] = load<int8x8_t>(inputs + m * kKCWords + q);
      JQ_UNROLL for (int v = 0; v < kVectors; ++v) {
        const auto first = load<int8x16_t>(weights + v * kLanes),
                   second = load<int8x16_t>(weights + kMicropanelWidth + v * kLanes);
        JQ_UNROLL for (int m = 0; m < kRows; ++m) {
          const int32x4_t sum = vdotq_lane_s32(int32x4_t(sums[m][v]), first, x[m], 0);
          sums[m][v] = U32(vdotq_lane_s32(sum, second, x[m], 1));
        }
      }
    }
  }

#ifdef __ARM_FEATURE_MATMUL_INT8
  // `smmla` multiplies two quads of two rows by two quads of two outputs, into a 2 x 2 matrix.
  template <int kRows, int kVectors>
  static JQ_INLINE void add_by_matrices(const uint32_t* weights, const uint32_t* inputs,
                                        int64_t quads, U32 (&sums)[kRows][kVectors]) {
    // From two rows of four outputs to two such matrices, and back.
    const auto exchange_halves = [&]() JQ_INLINE_LAMBDA {
      JQ_UNROLL for (int m = 0; m + 1 < kRows; m += 2) {
        JQ_UNROLL for (int v = 0; v < kVectors; ++v) {
          const auto a = uint64x2_t(sums[m][v]), b = uint64x2_t(sums[m + 1][v]);
          sums[m][v] = U32(vzip1q_u64(a, b)), sums[m + 1][v] = U32(vzip2q_u64(a, b));
        }
      }
    };
    exchange_halves();
    _Pragma("GCC unroll 1") for (int64_t q = 0; q < quads;
                                 q += 2, weights += 2 * kMicropanelWidth) {
      int8x16_t x[kRows / 2];
      JQ_UNROLL for (int m = 0; m < kRows; m += 2) {
        x[m / 2] = vcombine_s8(load<int8x8_t>(inputs + m * kKCWords + q),
                               load<int8x8_t>(inputs + (m + 1) * kKCWords + q));
      }
      JQ_UNROLL for (int v = 0; v < kVectors; ++v) {
        U32 w[2] = {load<U32>(weights + v * kLanes),
                    load<U32>(weights + kMicropanelWidth + v * kLanes)};
        zip(w[0], w[1]);
        JQ_UNROLL for (int m = 0; m < kRows; ++m) {
          sums[m][v] = U32(vmmlaq_s32(int32x4_t(sums[m][v]), x[m / 2], int8x16_t(w[m % 2])));
        }
      }
    }
    exchange_halves();
  }
#endif
};
using NarrowDot = WideDot;

#else

template <bool kIsNarrow>
struct PlainDot : NeonDot<PlainDot<kIsNarrow> > {
  static JQ_INLINE U32 add(U32 sum, U32 w, U32 x) {
    const auto a = int8x16_t(w), b = int8x16_t(x);
    const int16x8_t low = vmull_s8(vget_low_s8(a), vget_low_s8(b)), high = vmull_high_s8(a, b);
    // Two products of -128 overflow 16 bits, so only narrow levels are paired up there.
    if (kIsNarrow) return U32(vpadalq_s16(int32x4_t(sum), vpaddq_s16(low, high)));
    return sum + U32(vpaddq_s32(vpaddlq_s16(low), vpaddlq_s16(high)));
  }
};
using NarrowDot = PlainDot<true>;
using WideDot = PlainDot<false>;

#endif

using MiddleDot = NarrowDot;
using RectifiedDot = WideDot;
using SymmetricDot = WideDot;

}  // namespace jaxquant::JQ_BUILD
