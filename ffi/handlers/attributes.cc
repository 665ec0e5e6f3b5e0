#include "handlers/attributes.h"

#include <map>
#include <mutex>
#include <type_traits>

#include "handlers/formats.h"
#include "handlers/shapes.h"

namespace jaxquant {

std::shared_ptr<const Attributes> Attributes::decode(const xla::ffi::Dictionary& dictionary) {
  const auto decoded = std::make_shared<Attributes>();
  for (const std::string_view name : dictionary) {
    Attributes& to = *decoded;
    if (!to.copy<int64_t>(dictionary, name) && !to.copy<std::string_view>(dictionary, name) &&
        !to.copy<Span<int8_t>>(dictionary, name) && !to.copy<Span<int32_t>>(dictionary, name) &&
        !to.copy<Span<int64_t>>(dictionary, name) && !to.copy<Span<float>>(dictionary, name))
      refuse(name);
  }
  decoded->decode_formats();
  // An exported program may leave the choice to the processor that runs it. The fastest is last.
  const auto name = decoded->get<std::string_view>("build");
  for (const Build& build : builds()) {
    if ((build.name == name || name == "auto") && build.runnable) decoded->build_ = &build;
  }

  // Never destroyed: XLA's threads may still compile while the process exits.
  static auto& mutex = *new std::mutex;
  static auto& shared = *new std::map<std::string, std::weak_ptr<const Attributes>>;
  const std::string key = decoded->key();
  const std::lock_guard lock(mutex);
  if (auto earlier = shared[key].lock()) return earlier;
  for (auto i = shared.begin(); i != shared.end();)
    i = i->second.expired() ? shared.erase(i) : std::next(i);
  shared[key] = decoded;
  return decoded;
}

const Build& Attributes::build() const {
  if (build_) return *build_;
  throw std::invalid_argument("this processor cannot run the build '" +
                              std::string(get<std::string_view>("build")) + "'");
}

const Format& Attributes::code_format() const {
  if (!bits_of(code_format_.type)) refuse("code_format");
  return code_format_;
}

template <class T>
bool Attributes::copy(const xla::ffi::Dictionary& dictionary, std::string_view name) {
  xla::ffi::ErrorOr<T> found = dictionary.get<T>(name);
  if (!found.has_value()) return false;
  const T value = *found;
  Entry entry = {std::string(name), value, {}};
  if constexpr (std::is_integral_v<T>) {
    const auto* bytes = reinterpret_cast<const char*>(&value);
    entry.bytes.assign(bytes, bytes + sizeof value);
  } else {
    using Pointer = decltype(&value[0]);
    const auto* bytes = reinterpret_cast<const char*>(value.size() ? &value[0] : nullptr);
    entry.bytes.assign(bytes, bytes + value.size() * sizeof value[0]);
    entry.value = T(reinterpret_cast<Pointer>(entry.bytes.data()), value.size());
  }
  entries_.push_back(std::move(entry));
  return true;
}

void Attributes::decode_formats() {
  const auto rows = get<Span<int64_t>>("formats");
  require(rows.size() % kFormatRow == 0, "a format must have six numbers");
  for (size_t i = 0; i < rows.size(); i += kFormatRow) {
    formats_.push_back(parse_format(&rows[i]));
    const Type type = formats_.back().type;
    require(codec_of(type) != Codec::kCodebook && !is_trellis(type),
            "only the codes may have a codebook or a trellis");
  }
  if (!has("code_format")) return;

  const auto row = get<Span<int64_t>>("code_format");
  require(row.size() == kFormatRow, "a format must have six numbers");
  code_format_ = parse_format(row.begin());
  const Codec codec = codec_of(code_format_.type);
  require(codec != Codec::kAbsent && codec != Codec::kBool && codec != Codec::kPowerOfTwo &&
              (bits_of(code_format_.type) <= 16 || code_format_.type == kS32),
          "that format holds no codes");
  if (codec == Codec::kCodebook) {
    fill_codebook(get<Span<float>>("entries"), get<Span<float>>("edges"), codebook_);
    code_format_.codebook = &codebook_;
  } else if (codec == Codec::kTrellis) {
    fill_trellis(get<Span<int8_t>>("table"), bits_of(code_format_.type), codebook_);
    code_format_.codebook = &codebook_;
  }
}

// By bytes, since a codebook with -0 differs from one with +0.
std::string Attributes::key() const {
  std::string key;
  for (const auto& [name, value, bytes] : entries_) {
    for (const size_t number : {name.size(), value.index(), bytes.size()})
      key.append(std::to_string(number)).append(" ");
    key.append(name).append(bytes.begin(), bytes.end());
  }
  return key;
}

const Attributes::Entry* Attributes::find(std::string_view name) const {
  for (const Entry& entry : entries_) {
    if (entry.name == name) return &entry;
  }
  return nullptr;
}

void Attributes::refuse(std::string_view name) {
  throw std::invalid_argument("the attribute '" + std::string(name) +
                              "' is missing or has another type");
}

}  // namespace jaxquant
