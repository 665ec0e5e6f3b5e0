// Where an element lies among the groups.
#pragma once

#include "kernels/loops.h"

namespace jaxquant::JQ_BUILD {

constexpr bool is_power_of_two(int64_t n) { return (n & (n - 1)) == 0; }

struct Division {
  int64_t quotient, remainder;
};

// For a >= 0 and b > 0. A 64-bit division can take as long as converting a hundred elements.
JQ_INLINE Division divide(int64_t a, int64_t b) {
  if (is_power_of_two(b)) return {a >> __builtin_ctzll(b), a & (b - 1)};
  if ((a | b) >> 32) return {a / b, a % b};
  return {uint32_t(a) / uint32_t(b), uint32_t(a) % uint32_t(b)};
}

// A row is a run along a grouping's last axis.
struct Position {
  int64_t column;
  int64_t row_group;     // The group of the row's first element.
  int64_t rows_before;   // Neighbouring rows with the same groups: those before this one,
  int64_t rows_onwards;  // and this one with those after it.
};

JQ_INLINE Grouping::Axis last_axis(const Grouping& grouping) {
  return grouping.axes[grouping.rank - 1];
}

inline Position locate(const Grouping& grouping, int64_t index) {
  if (grouping.rank == 1) return {index, 0, 0, 1};
  const auto blocks_along = [](Grouping::Axis axis) {
    return divide(axis.length - 1, axis.block).quotient + 1;
  };
  const Grouping::Axis last = last_axis(grouping);
  auto [row, column] = divide(index, last.length);
  Position position = {column, 0, 0, 1};
  int64_t stride = blocks_along(last);
  for (int axis = grouping.rank - 2; axis >= 0; --axis) {
    const auto [length, block] = grouping.axes[axis];
    const auto [outer, here] = axis ? divide(row, length) : Division{0, row};
    const auto [group, offset] = divide(here, block);
    position.row_group += group * stride;
    if (axis == grouping.rank - 2) {
      position.rows_before = offset;
      position.rows_onwards = min(block - offset, length - here);
    }
    if (axis) row = outer, stride *= blocks_along(grouping.axes[axis]);
  }
  return position;
}

}  // namespace jaxquant::JQ_BUILD
