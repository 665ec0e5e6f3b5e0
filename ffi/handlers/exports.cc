// Everything that Python finds in the library.

#include <memory>
#include <new>
#include <string>

#include "handlers/handlers.h"
#include "handlers/multiply.h"

namespace jaxquant {
namespace {

namespace ffi = xla::ffi;

// What XLA keeps for each call in a program.
struct CallState {
  inline static ffi::TypeId id = {};
  std::shared_ptr<const Attributes> attributes;
};

template <class Action>
ffi::Error reporting_errors(Action action) {
  try {
    return action();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("Malformed jaxquant call: ") + error.what());
  } catch (const std::bad_alloc&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "jaxquant ran out of memory");
  }
}

// The state's type is registered here, and the state set through the C interface. Were the handler
// to return it, XLA would want the type before the handler, and JAX registers handlers first.
ffi::Error instantiate(ffi::Context context, ffi::Dictionary attributes) {
  const XLA_FFI_Api* api = context.api();
  const auto succeeded = [&](XLA_FFI_Error* error) {
    if (error) ffi::internal::DestroyError(api, error);
    return !error;
  };
  static constexpr XLA_FFI_TypeInfo kInfo = ffi::MakeTypeInfo<CallState>();
  static const bool is_registered =
      succeeded(ffi::Ffi::RegisterTypeId(api, "jaxquant.CallState", &CallState::id, &kInfo));

  return reporting_errors([&] {
    std::unique_ptr<CallState> state(new CallState{Attributes::decode(attributes)});
    XLA_FFI_State_Set_Args arguments = {};
    arguments.struct_size = XLA_FFI_State_Set_Args_STRUCT_SIZE;
    arguments.ctx = context.ctx(), arguments.stage = XLA_FFI_ExecutionStage_INSTANTIATE;
    arguments.type_id = &CallState::id, arguments.state = state.get();
    if (!is_registered || !succeeded(api->XLA_FFI_State_Set(&arguments)))
      return ffi::Error::Internal("XLA refused to keep the attributes of a jaxquant call");
    state.release();
    return ffi::Error::Success();
  });
}

template <void (*kHandle)(Call&)>
ffi::Error guarded(ffi::ThreadPool pool, CallState* state, ffi::RemainingArgs operands,
                   ffi::RemainingRets results, ffi::Dictionary) {
  return reporting_errors([&] {
    Call call(pool, operands, results, *state->attributes);
    kHandle(call);
    return ffi::Error::Success();
  });
}

auto binding() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .Ctx<ffi::State<CallState>>()
      .RemainingArgs()
      .RemainingRets()
      .Attrs();
}

auto first_stage() { return ffi::Ffi::BindInstantiate().Ctx<ffi::Context>().Attrs(); }

std::string build_names(bool only_runnable) {
  std::string names;
  for (const Build& build : builds()) {
    if (build.runnable || !only_runnable) names.append(build.name).append(" ");
  }
  return names;
}

}  // namespace

#pragma GCC visibility push(default)

// The first stage of all the handlers that follow.
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxquant_instantiate, instantiate, first_stage());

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
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxquant_epilogue, guarded<handle_epilogue>, binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxquant_attention, guarded<handle_attention>, binding());

// INTERFACE_VERSION in jaxquant/_backends/cpu/library.py says when to raise this.
extern "C" int jaxquant_interface_version() { return 7; }

extern "C" const char* jaxquant_jaxlib_version() { return JQ_JAXLIB_VERSION; }

extern "C" const char* jaxquant_latest_product_loop() { return latest_product_loop(); }

extern "C" const char* jaxquant_latest_attention_counts() { return latest_attention_counts(); }

extern "C" const char* jaxquant_latest_product_tasks() {
  static thread_local std::string count;
  return (count = std::to_string(latest_product_tasks())).c_str();
}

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
