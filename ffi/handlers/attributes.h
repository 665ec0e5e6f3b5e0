// A call's attributes, decoded when XLA instantiates it. They are not part of a serialized program:
// XLA instantiates its calls again when it loads one. jaxquant/_backends/cpu/attributes.py is the
// other side.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "handlers/builds.h"
#include "xla/ffi/api/ffi.h"

namespace jaxquant {

class Attributes {
 public:
  // Calls with equal attributes share one copy. A model's weights push everything else out of the
  // caches, so a copy for each layer would be read from memory at every step.
  static std::shared_ptr<const Attributes> decode(const xla::ffi::Dictionary& dictionary);

  const Build& build() const;
  // One for each operand and result, absent ones too.
  const std::vector<Format>& formats() const { return formats_; }
  const Format& code_format() const;

  bool has(std::string_view name) const { return find(name); }

  // T is int64_t, std::string_view, or a span.
  template <class T>
  T get(std::string_view name) const {
    const Entry* entry = find(name);
    if (const T* value = entry ? std::get_if<T>(&entry->value) : nullptr) return *value;
    refuse(name);
  }

 private:
  template <class T>
  using Span = xla::ffi::Span<const T>;

  struct Entry {
    std::string name;
    std::variant<int64_t, std::string_view, Span<int8_t>, Span<int32_t>, Span<int64_t>, Span<float>>
        value;
    std::vector<char> bytes;  // What a string or a span points to.
  };

  template <class T>
  bool copy(const xla::ffi::Dictionary& dictionary, std::string_view name);
  void decode_formats();
  std::string key() const;
  const Entry* find(std::string_view name) const;
  [[noreturn]] static void refuse(std::string_view name);

  std::vector<Entry> entries_;
  std::vector<Format> formats_;
  const Build* build_ = nullptr;  // Null if this processor cannot run it.
  Format code_format_ = {};
  CodebookTables codebook_;
};

}  // namespace jaxquant
