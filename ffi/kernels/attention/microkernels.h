// The two float32 products of attention. Between them they take keys and values in either order of
// axes, so that neither is ever transposed.
#pragma once

#include "kernels/loops.h"

namespace jaxquant::JQ_BUILD {

// The register tile of `multiply` is kMR rows of kNR vectors. With few rows, both products take
// kFewRows at a time, and decode each vector of the other operand once for all of them.
constexpr int kMR = 6, kNR = kRegisters / 8, kFewRows = 4;

// Rows of whole vectors. `at` and `prefetch_ahead` are all that a product asks of its right
// operand.
struct Rows {
  float* data;
  int64_t stride;

  JQ_INLINE float* operator[](int64_t row) const { return data + row * stride; }
  JQ_INLINE F32 at(int64_t row, int64_t column) const { return load<F32>((*this)[row] + column); }
  JQ_INLINE void prefetch_ahead(int64_t, int64_t) const {}
};

// A matrix that is read one element at a time, and so may have any strides.
struct Strided {
  const float* data;
  int64_t row_stride, column_stride;
};

// (m x k) times (k x n), stored in `result` or added to it. n is rounded up to whole vectors.
struct Product {
  int64_t m, k, n;
  Rows result;
  bool accumulates;
};

template <int kRows, int kVectors, class Right>
JQ_INLINE void multiply_tile(Strided a, const Right& b, Product product, int64_t row,
                             int64_t column) {
  F32 sums[kRows][kVectors] = {};
  const float* left = a.data + row * a.row_stride;
  for (int64_t k = 0; k < product.k; ++k, left += a.column_stride) {
    F32 right[kVectors];
    JQ_UNROLL for (int j = 0; j < kVectors; ++j) {
      right[j] = b.at(k, column + j * kLanes);
      b.prefetch_ahead(k, column + j * kLanes);
    }
    JQ_UNROLL for (int i = 0; i < kRows; ++i) {
      JQ_UNROLL for (int j = 0; j < kVectors; ++j) {
        sums[i][j] = multiply_add(splat(left[i * a.row_stride]), right[j], sums[i][j]);
      }
    }
  }
  float* target = product.result[row] + column;
  JQ_UNROLL for (int i = 0; i < kRows; ++i, target += product.result.stride) {
    JQ_UNROLL for (int j = 0; j < kVectors; ++j) {
      if (product.accumulates) sums[i][j] += load<F32>(target + j * kLanes);
      store(target + j * kLanes, sums[i][j]);
    }
  }
}

template <int kMostRows, int kVectors, class Right>
JQ_NOINLINE void multiply_strip(const Strided& a, const Right& right, const Product& product,
                                int64_t column) {
  const Right b = right;
  // The strip's alignment tells the compiler which vectors begin a cache line.
  column &= -(kVectors * kLanes);
  for (int64_t row = 0; row < product.m; row += kMostRows) {
    with_count<kMostRows>(product.m - row, [&](auto rows) JQ_INLINE_LAMBDA {
      multiply_tile<rows, kVectors>(a, b, product, row, column);
    });
  }
}

// a b.
template <int kMostRows, class Right>
JQ_INLINE void multiply(const Strided& a, const Right& b, const Product& product) {
  const int64_t n = ceil_to(product.n, kLanes);
  int64_t column = 0;
  for (; column + kNR * kLanes <= n; column += kNR * kLanes)
    multiply_strip<kMostRows, kNR>(a, b, product, column);
  if constexpr (kNR > 2) {
    if (column + 2 * kLanes <= n) {
      multiply_strip<kMostRows, 2>(a, b, product, column);
      column += 2 * kLanes;
    }
  }
  if (column < n) multiply_strip<kMostRows, 1>(a, b, product, column);
}

// A vector of dot products: those of kRows rows of `a` with the rows of `b` from `first` on.
template <int kRows, class Right>
JQ_INLINE void dot_tile(Rows a, const Right& b, Product product, int64_t row, int64_t first) {
  constexpr int kWidth = kLanes / kFewRows;
  F32 sums[kLanes] = {};
  for (int64_t k = 0; k < product.k; k += kLanes) {
    JQ_UNROLL for (int j = 0; j < kWidth; ++j) {
      const int64_t line = min(first + j, product.n - 1);
      const F32 right = b.at(line, k);
      b.prefetch_ahead(line, k);
      JQ_UNROLL for (int i = 0; i < kRows; ++i) {
        sums[i * kWidth + j] = multiply_add(a.at(row + i, k), right, sums[i * kWidth + j]);
      }
    }
  }
  typedef float Some __attribute__((vector_size(4 * kWidth)));
  Some dots[kFewRows];
  store(dots, reduce_each(sums, [](F32 x, F32 y) { return x + y; }));
  JQ_UNROLL for (int i = 0; i < kRows; ++i) {
    float* const target = product.result[row + i] + first;
    store(target, product.accumulates ? load<Some>(target) + dots[i] : dots[i]);
  }
}

// a b^T, where both have zeros after column k.
template <class Right>
JQ_NOINLINE void multiply_transposed(const Rows& left, const Right& right, const Product& sizes) {
  const Rows a = left;
  const Right b = right;
  const Product product = sizes;
  for (int64_t row = 0; row < product.m; row += kFewRows) {
    with_count<kFewRows>(product.m - row, [&](auto rows) JQ_INLINE_LAMBDA {
      for (int64_t first = 0; first < product.n; first += kLanes / kFewRows)
        dot_tile<rows>(a, b, product, row, first);
    });
  }
}

// Calls `put(row, column, vector)` for the transpose of an (m x n) matrix, in whole squares.
template <class Put>
JQ_INLINE void for_each_transposed(Rows matrix, int64_t m, int64_t n, Put put) {
  for (int64_t i = 0; i < m; i += kLanes) {
    for (int64_t j = 0; j < n; j += kLanes) {
      F32 square[kLanes];
      JQ_UNROLL for (int l = 0; l < kLanes; ++l) square[l] = load<F32>(matrix[i + l] + j);
      transpose(square);
      JQ_UNROLL for (int l = 0; l < kLanes; ++l) put(j + l, i, square[l]);
    }
  }
}

inline void copy_transposed(Rows from, int64_t m, int64_t n, Rows to) {
  for_each_transposed(from, m, n, [&](int64_t i, int64_t j, F32 v) { store(to[i] + j, v); });
}

}  // namespace jaxquant::JQ_BUILD
