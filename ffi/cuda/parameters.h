// How a product reads the scales, zero points or offsets of its weights.
#pragma once

#include "cuda/fields.h"
#include "cuda/formats.h"

// A warp takes 16 outputs at once, and this much of K in a step.
constexpr int kTileRows = 16, kStep = 256;

// An array of (matrices, rows, columns), where an axis of length 1 serves all.
struct Parameter {
  const uint8_t* elements;
  const uint8_t* factors;  // If the elements are codes: a float for each 2^run_bits of them.
  alignas(8) int rows_per_matrix;  // 0 if all matrices share them.
  alignas(8) int outputs_per_row, columns, run_bits;

  DEVICE int row_of(int matrix, int output) const {
    return matrix * rows_per_matrix +
           (outputs_per_row == 1 ? output : uint32_t(output) / outputs_per_row);
  }
};

struct Absent {};

// kExtent inputs share an element, or all do if it is 0. kAligned promises that it is the size of a
// product's groups, and that a row is a whole number of the runs that a lane takes.
template <typename Element, int kExtent, bool kAligned, typename Factor = Absent>
struct Reader {};

template <typename T>
constexpr bool kIsPresent = true;
template <>
constexpr bool kIsPresent<Absent> = false;

// One tile's parameters for one step, which has groups of kGroup inputs. Lanes r and r + 16 each
// hold half of those of row r. `fetch` does not wait for memory, so it can run a step ahead.
template <typename Reader, int kGroup>
class TileParameters {
 public:
  DEVICE void start(const Parameter&, int, int) {}
  DEVICE void fetch(const Parameter&, int) {}
  DEVICE void decode(float) {}
};

template <typename Element, int kExtent, bool kAligned, typename Factor, int kGroup>
class TileParameters<Reader<Element, kExtent, kAligned, Factor>, kGroup> {
 public:
  DEVICE void start(const Parameter& parameter, int matrix, int output) {
    row_ = parameter.row_of(matrix, output);
  }

  DEVICE void fetch(const Parameter& parameter, int step) {
    const int group =
        step * (kStep / kGroup) + (kGroup < kStep) * (thread_index() % 32 / kTileRows) * kCount;
    const uint64_t row_start = uint64_t(row_) * parameter.columns;
    if constexpr (kAligned) {
      const int column = min(group, parameter.columns - kCount);
      runs_[0] = Run::load(parameter.elements, (row_start + column) / kCount);
      if constexpr (kIsPresent<Factor>) {
        using One = Fields<Factor::kBits, 1>;
        factor_ = One::load(parameter.factors, (row_start + column) >> parameter.run_bits)[0];
      }
    } else {
      UNROLL for (int i = 0; i < kCount; ++i) {
        const int column = kExtent ? (group + i) * kGroup / max(kExtent, 1) : 0;
        runs_[i] = Run::load(parameter.elements, row_start + min(column, parameter.columns - 1));
      }
    }
  }

  DEVICE void decode(float multiplier) {
    UNROLL for (int i = 0; i < kCount; ++i) {
      values_[i] = Element::value(kAligned ? runs_[0][i] : runs_[i][0]);
      if constexpr (kIsPresent<Factor>) values_[i] *= Factor::value(factor_);
      values_[i] *= multiplier;
    }
  }

  // All lanes must ask together, for the same group.
  DEVICE float of(int row, int group) const {
    return as_float(shuffle(as_bits(values_[group % kCount]), row + group / kCount * kTileRows));
  }

 private:
  static constexpr int kCount = kGroup < kStep ? kStep / kGroup / 2 : 1;
  using Run = Fields<Element::kBits, kAligned ? kCount : 1>;

  int row_;
  Run runs_[kAligned ? 1 : kCount];
  uint32_t factor_;
  float values_[kCount];
};
