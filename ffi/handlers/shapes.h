// Shapes, and how a parameter's shape groups an array's elements.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <vector>

#include "kernels/jobs.h"

namespace jaxquant {

using Shape = std::vector<int64_t>;

// Malformed calls end here, and the handler's boundary turns the exception into an XLA error.
inline void require(bool condition, const char* expectation) {
  if (!condition) throw std::invalid_argument(expectation);
}

inline int64_t divide_up(int64_t a, int64_t b) { return a / b + (a % b != 0); }
inline int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

inline int64_t product(Shape::const_iterator begin, Shape::const_iterator end) {
  int64_t size = 1;
  while (begin != end) size *= *begin++;
  return size;
}
inline int64_t product(const Shape& shape) { return product(shape.begin(), shape.end()); }

inline Shape group_shape(const Shape& shape, const Shape& blocks) {
  Shape groups = shape;
  for (size_t i = 0; i < shape.size(); ++i) groups[i] = divide_up(shape[i], blocks[i]);
  return groups;
}

// Along each axis, a parameter has one entry in all, one for each element, or one for each block.
inline Grouping grouping_of(const Shape& parameter, const Shape& shape, const Shape& blocks) {
  require(parameter.size() == shape.size(), "a parameter must have the rank of its array");
  Grouping grouping = {1, {{1, 1}}};
  for (size_t i = 0; i < shape.size(); ++i) {
    const int64_t length = shape[i], block = parameter[i] == 1        ? length
                                             : parameter[i] == length ? 1
                                                                      : blocks[i];
    require(parameter[i] == divide_up(length, block),
            "a parameter's shape must fit its array's groups");
    Grouping::Axis& last = grouping.axes[grouping.rank - 1];
    if (block == length) {
      last = {last.length * length, last.block * length};
    } else if (last.length == 1 || (last.block == 1 && length % block == 0)) {
      last = {last.length * length, block};
    } else {
      require(grouping.rank < kMaxAxes, "a parameter may vary along at most 32 separate axes");
      grouping.axes[grouping.rank++] = {length, block};
    }
  }
  return grouping;
}

}  // namespace jaxquant
