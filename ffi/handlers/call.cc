#include "handlers/call.h"

#include <sys/mman.h>

#include <algorithm>

#include "handlers/formats.h"

namespace jaxquant {
namespace {

namespace ffi = xla::ffi;
using Integers = ffi::Span<const int64_t>;

// A large result is fresh memory, and faulting it in by small pages takes longer than filling it.
void ask_for_huge_pages([[maybe_unused]] const Stream& stream) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 1 << 21;
  const auto start = uintptr_t(stream.data), stop = uintptr_t(address_of(stream, stream.size));
  const uintptr_t begin = (start + kHugePage - 1) & -kHugePage, end = stop & -kHugePage;
  if (stop - start >= 2 * kHugePage)
    madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace

const Array& Array::of_type(std::initializer_list<Type> types) const {
  require(std::find(types.begin(), types.end(), type()) != types.end(),
          "an array is absent, or has a type that its role does not allow");
  return *this;
}

const Array& Array::of_shape(const Shape& expected) const {
  require(*this && shape == expected, "an array is absent, or its shape does not match the others");
  return *this;
}

Array Call::next(bool is_result) {
  require(arrays_read_ < attributes_.formats().size(), "there must be a format for each array");
  const Format& format = attributes_.formats()[arrays_read_++];
  if (codec_of(format.type) == Codec::kAbsent) return {};

  require(is_result ? results_read_ < results_.size() : operands_read_ < operands_.size(),
          "there must be a buffer for each array that has a format");
  const ffi::AnyBuffer buffer = is_result ? **results_.get<ffi::AnyBuffer>(results_read_++)
                                          : *operands_.get<ffi::AnyBuffer>(operands_read_++);
  require(element_bits(buffer.element_type()) == bits_of(format.type),
          "a buffer's elements must have its format's width");
  Shape shape(buffer.dimensions().begin(), buffer.dimensions().end());
  const Stream stream = {static_cast<uint8_t*>(buffer.untyped_data()), format, product(shape), 0};
  require(stream.size > 0, "no array may be empty");
  if (is_result) ask_for_huge_pages(stream);
  return {stream, std::move(shape)};
}

const Format& Call::target_format() const {
  require(!is_trellis(code_format().type), "the kernels only read trellis codes");
  return code_format();
}

Shape Call::shape_of_codes(const Array& data) {
  const int bits = bits_of(code_format().type);
  Shape shape = data.shape;
  if (bits < 8 && !shape.empty()) {
    const int64_t padding = attribute<int64_t>("padding");
    require(0 <= padding && padding * bits < 8, "the padding must be less than a byte");
    shape.back() = shape.back() * 8 / bits - padding;
  }
  return shape;
}

Stream Call::codes(const Array& data, const Shape& shape) {
  const Format& format = code_format();
  const int bits = bits_of(format.type);
  require(bits_of(data.type()) == std::max(bits, 8), "stored codes must have their format's width");
  Shape stored = shape;
  int64_t ragged_row = 0;
  if (bits < 8) {
    require(!shape.empty(), "packed codes must have an axis");
    require(!is_trellis(format.type) || shape.back() % kTrellisWord == 0,
            "trellis codes must fill whole words");
    stored.back() = divide_up(shape.back() * bits, 8);
    if (shape.back() * bits % 8) ragged_row = shape.back();
  }
  return {data.of_shape(stored).stream.data, format, product(shape), ragged_row};
}

Shape Call::blocks(const Shape& shape) const {
  const auto extents = attribute<Integers>("extents");
  Shape blocks(shape.size(), 1);
  for (size_t i = 1; i <= std::min(shape.size(), extents.size()); ++i) {
    const int64_t extent = extents[extents.size() - i], length = shape[shape.size() - i];
    require(extent >= 0, "no extent may be negative");
    blocks[shape.size() - i] = extent == 0 ? length : std::min(extent, length);
  }
  return blocks;
}

Parameter parameter_of(const Array& array, const Shape& shape, const Shape& blocks) {
  if (!array) return {};
  require(bits_of(array.type()) >= 8, "no parameter may be packed");
  const Shape& groups = array.shape.empty() ? Shape(shape.size(), 1) : array.shape;
  return {array.stream, grouping_of(groups, shape, blocks)};
}

Affine Call::affine(const Shape& shape, const Array& scale, const Array& zero_point,
                    const Array& tensor_scale) {
  scale.of_type({kF32, kF16, kBF16, kF8, kE8M0});
  if (tensor_scale) tensor_scale.of_type({kF32});
  require(!zero_point || is_integer(code_format().type),
          "only integer codes may have a zero point");
  const Shape sizes = blocks(shape);
  return {parameter_of(scale, shape, sizes), parameter_of(zero_point, shape, sizes),
          parameter_of(tensor_scale, shape, sizes)};
}

Rounding Call::rounding() const {
  return option<Rounding>("rounding", {"nearest_even", "nearest_away", "toward_zero", "floor",
                                       "ceil", "to_odd", "stochastic"});
}

RandomSource Call::random(const Array& words, const Shape& shape) const {
  if (rounding() != Rounding::kStochastic) return {};
  const auto* data = reinterpret_cast<const uint32_t*>(words.of_type({kU32}).stream.data);
  if (!flag("from_keys")) {
    words.of_shape(shape);
    return {data, 0};
  }
  require(!words.shape.empty() && words.shape.size() <= shape.size() + 1,
          "keys must have the shape (*batch, 2)");
  Shape keys(shape.begin(), shape.begin() + (words.shape.size() - 1));
  const int64_t period = product(shape) / product(keys);
  keys.push_back(2);
  words.of_shape(keys);
  return {data, period};
}

int Call::index_of(std::string_view name, std::initializer_list<std::string_view> names) const {
  const auto value = attribute<std::string_view>(name);
  const auto found = std::find(names.begin(), names.end(), value);
  if (found == names.end())
    throw std::invalid_argument("'" + std::string(value) + "' is no known " + std::string(name));
  return int(found - names.begin());
}

}  // namespace jaxquant
