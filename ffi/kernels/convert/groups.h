// Where an element lies among the groups.
#pragma once

#include "kernels/loops.h"

namespace jaxquant::JQ_BUILD {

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
  const Grouping::Axis last = last_axis(grouping);
  Position position = {index % last.length, 0, 0, 1};
  int64_t row = index / last.length, stride = ceil_div(last.length, last.block);
  for (int axis = grouping.rank - 2; axis >= 0; --axis) {
    const auto [length, block] = grouping.axes[axis];
    const int64_t here = axis ? row % length : row;
    position.row_group += here / block * stride;
    if (axis == grouping.rank - 2) {
      position.rows_before = here % block;
      position.rows_onwards = min(block - position.rows_before, length - here);
    }
    if (axis) {
      row /= length;
      stride *= ceil_div(length, block);
    }
  }
  return position;
}

inline int64_t group_of(const Grouping& grouping, int64_t index) {
  const Position position = locate(grouping, index);
  return position.row_group + position.column / last_axis(grouping).block;
}

}  // namespace jaxquant::JQ_BUILD
