// Everything that Python finds in the library.

#include <new>
#include <string>

#include "handlers/handlers.h"
#include "handlers/multiply.h"

namespace jaxquant {
namespace {

namespace ffi = xla::ffi;

template <void (*kHandle)(Call&)>
ffi::Error guarded(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   ffi::Dictionary attributes) {
  try {
    Call call(pool, operands, results, attributes);
    kHandle(call);
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("Malformed jaxquant call: ") + error.what());
  } catch (const std::bad_alloc&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "jaxquant ran out of memory");
  }
}

auto binding() {
  return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs();
}

std::string build_names(bool only_runnable) {
  std::string names;
  for (const Build& build : builds()) {
    if (build.runnable || !only_runnable) names.append(build.name).append(" ");
  }
  return names;
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxquant_cast, guarded<handle_cast>, binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxquant_quantize, guarded<handle_quantize>, binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxquant_tangent, guarded<handle_tangent>, binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxquant_dequantize, guarded<handle_dequantize>, binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxquant_requantize, guarded<handle_requantize>, binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxquant_extremes, guarded<handle_extremes>, binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxquant_calibrate, guarded<handle_calibrate>, binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxquant_matmul, guarded<handle_matmul>, binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxquant_integer_matmul, guarded<handle_integer_matmul>, binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxquant_binary_matmul, guarded<handle_binary_matmul>, binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxquant_convolution, guarded<handle_convolution>, binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxquant_attention, guarded<handle_attention>, binding());

// INTERFACE_VERSION in jaxquant/_backends/cpu/library.py says when to raise this.
extern "C" int jaxquant_interface_version() { return 6; }

extern "C" const char* jaxquant_jaxlib_version() { return JQ_JAXLIB_VERSION; }

extern "C" const char* jaxquant_latest_product_loop() { return latest_product_loop(); }

extern "C" const char* jaxquant_latest_attention_counts() { return latest_attention_counts(); }

extern "C" const char* jaxquant_builds() {
  static const std::string names = build_names(false);
  return names.c_str();
}

extern "C" const char* jaxquant_runnable_builds() {
  static const std::string names = build_names(true);
  return names.c_str();
}

#pragma GCC visibility pop

}  // namespace jaxquant
