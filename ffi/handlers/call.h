// One call from XLA, checked as it is read.
#pragma once

#include <initializer_list>
#include <stdexcept>
#include <string>
#include <string_view>

#include "handlers/attributes.h"
#include "handlers/shapes.h"
#include "kernels/jobs.h"
#include "xla/ffi/api/ffi.h"

namespace jaxquant {

// An operand or a result. An absent one has no data and no shape.
struct Array {
  Stream stream;
  Shape shape;

  explicit operator bool() const { return codec_of(stream.format.type) != Codec::kAbsent; }
  Type type() const { return stream.format.type; }
  // Returns the array, which must be present and of one of these types.
  const Array& of_type(std::initializer_list<Type> types) const;
  const Array& of_values() const { return of_type({kF32, kF16, kBF16}); }
  const Array& of_shape(const Shape& expected) const;
};

// `array` as a parameter of an array of `shape`. It may be absent, or a scalar.
Parameter parameter_of(const Array& array, const Shape& shape, const Shape& blocks);

class Call {
 public:
  Call(xla::ffi::ThreadPool pool, xla::ffi::RemainingArgs operands, xla::ffi::RemainingRets results,
       const Attributes& attributes)
      : pool_(pool), operands_(operands), results_(results), attributes_(attributes) {}

  xla::ffi::ThreadPool* pool() { return &pool_; }
  const Build& build() const { return attributes_.build(); }

  // The operands and then the results, in order, each of them once.
  Array operand() { return next(false); }
  Array result() { return next(true); }
  size_t result_count() const { return results_.size(); }

  // The shape of the codes that an operand or result stores.
  Shape shape_of_codes(const Array& data);
  // `data` as the storage for codes of that shape.
  Stream codes(const Array& data, const Shape& shape);
  const Format& code_format() const { return attributes_.code_format(); }
  // The same, for a handler that rounds values to it.
  const Format& target_format() const;

  // The block size along each axis of an array of this shape.
  Shape blocks(const Shape& shape) const;
  Affine affine(const Shape& shape, const Array& scale, const Array& zero_point,
                const Array& tensor_scale);
  Rounding rounding() const;
  RandomSource random(const Array& words, const Shape& shape) const;

  template <class T>
  T attribute(std::string_view name) const {
    return attributes_.get<T>(name);
  }
  bool has(std::string_view name) const { return attributes_.has(name); }
  bool flag(std::string_view name) const { return attribute<int64_t>(name) != 0; }

  // `names` are those of the enumerators, in order.
  template <class Enum>
  Enum option(std::string_view name, std::initializer_list<std::string_view> names) const {
    return Enum(index_of(name, names));
  }

 private:
  Array next(bool is_result);
  int index_of(std::string_view name, std::initializer_list<std::string_view> names) const;

  xla::ffi::ThreadPool pool_;
  xla::ffi::RemainingArgs operands_;
  xla::ffi::RemainingRets results_;
  const Attributes& attributes_;
  size_t arrays_read_ = 0, operands_read_ = 0, results_read_ = 0;
};

}  // namespace jaxquant
