// The one handler of the cuda backend, which starts any kernel in this folder.
//
// It builds with a C++ compiler alone, and opens NVRTC and the driver when it first needs them. A
// call names its kernel, so that a program can be cached or serialized, and run in another process.

#include <dlfcn.h>

#include <cstring>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace jaxquant {
namespace {

namespace ffi = xla::ffi;

class Library {
 public:
  explicit Library(const std::string& path) : handle_(dlopen(path.c_str(), RTLD_NOW)) {
    if (!handle_) throw std::runtime_error(dlerror());
  }

  template <typename... Arguments>
  int status(const char* name, Arguments... arguments) const {
    void* function = dlsym(handle_, name);
    if (!function) throw std::runtime_error(dlerror());
    return reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
  }

  template <typename... Arguments>
  void call(const char* name, Arguments... arguments) const {
    if (const int error = status(name, arguments...)) {
      throw std::runtime_error(std::string(name) + " failed with error " + std::to_string(error));
    }
  }

 private:
  void* handle_;
};

std::string nvrtc_path, builtins_path, source_root;

const Library& nvrtc() {
  // NVRTC opens its builtins by name, which finds them only if they are open already.
  static const Library builtins(builtins_path), library(nvrtc_path);
  return library;
}

const Library& driver() {
  static const Library library("libcuda.so.1");
  return library;
}

struct Compiled {
  std::string cubin, symbol, log;
};

// `kernel` is a template with its arguments, and `architecture` a number such as 90.
Compiled compile(const std::string& kernel, int architecture) {
  const std::string target = "-arch=sm_" + std::to_string(architecture),
                    include = "-I" + source_root;
  // A product and a sum round separately, unless the code says fma.
  const char* options[] = {target.c_str(),    include.c_str(), "-std=c++17",
                           "-default-device", "-fmad=false",   "-Xptxas=-v"};
  const char* source = "#include \"cuda/calibrate.h\"\n#include \"cuda/matmul.h\"\n";
  struct Program {
    void* handle = nullptr;
    ~Program() { nvrtc().status("nvrtcDestroyProgram", &handle); }
  };
  const Library& compiler = nvrtc();
  Program program;
  compiler.call("nvrtcCreateProgram", &program.handle, source, "jaxquant.cu", 0, nullptr, nullptr);
  compiler.call("nvrtcAddNameExpression", program.handle, kernel.c_str());
  const int error =
      compiler.status("nvrtcCompileProgram", program.handle, int(std::size(options)), options);

  const auto output = [&](const char* get_size, const char* get) {
    size_t size;
    compiler.call(get_size, program.handle, &size);
    std::string bytes(size, 0);
    compiler.call(get, program.handle, bytes.data());
    return bytes;
  };
  const std::string log = output("nvrtcGetProgramLogSize", "nvrtcGetProgramLog");
  if (error) throw std::runtime_error("NVRTC could not compile it. " + log);
  const char* symbol;
  compiler.call("nvrtcGetLoweredName", program.handle, kernel.c_str(), &symbol);
  return {output("nvrtcGetCUBINSize", "nvrtcGetCUBIN"), symbol, log};
}

// The numbers of the driver's attributes.
constexpr int kMajor = 75, kMinor = 76, kMaxSharedBytes = 97;
constexpr int kStaticSharedBytes = 1, kMaxDynamicSharedBytes = 8;

// The kernel as a function of the current context. Each is compiled once for an architecture.
void* load(std::string_view kernel) {
  static std::mutex mutex;
  static std::map<std::pair<int, std::string>, Compiled> compiled;
  static std::map<std::pair<void*, std::string>, void*> loaded;
  void* context;
  driver().call("cuCtxGetCurrent", &context);
  const std::string name(kernel);
  const std::lock_guard lock(mutex);
  if (const auto found = loaded.find({context, name}); found != loaded.end()) return found->second;

  int device, major, minor, max_bytes, static_bytes;
  driver().call("cuCtxGetDevice", &device);
  driver().call("cuDeviceGetAttribute", &major, kMajor, device);
  driver().call("cuDeviceGetAttribute", &minor, kMinor, device);
  driver().call("cuDeviceGetAttribute", &max_bytes, kMaxSharedBytes, device);
  Compiled& code = compiled[{10 * major + minor, name}];
  if (code.cubin.empty()) code = compile(name, 10 * major + minor);
  void *module, *function;
  driver().call("cuModuleLoadData", &module, code.cubin.data());
  driver().call("cuModuleGetFunction", &function, module, code.symbol.c_str());
  driver().call("cuFuncGetAttribute", &static_bytes, kStaticSharedBytes, function);
  driver().call("cuFuncSetAttribute", function, kMaxDynamicSharedBytes, max_bytes - static_bytes);
  return loaded[{context, name}] = function;
}

// Runs `action` in the stream's context.
template <typename Action>
ffi::Error guarded(void* stream, std::string_view kernel, Action action) {
  try {
    void* context;
    driver().call("cuStreamGetCtx", stream, &context);
    driver().call("cuCtxPushCurrent_v2", context);
    struct Restore {
      void* popped;
      ~Restore() { driver().status("cuCtxPopCurrent_v2", &popped); }
    } restore;
    action();
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::Internal("jaxquant could not start " + std::string(kernel) + ": " +
                                error.what());
  }
}

using Numbers = ffi::Span<const int64_t>;

// Compiling takes a second, and must not happen while XLA records a CUDA graph.
ffi::Error initialize(void* stream, ffi::RemainingArgs, ffi::RemainingRets, std::string_view kernel,
                      Numbers, Numbers, Numbers) {
  return guarded(stream, kernel, [&] { load(kernel); });
}

// `grid` is three counts of blocks, then threads and bytes of shared memory. `fields` are those of
// the kernel's job, 8 bytes each, and `places` says which of them point at the operands and then
// the results.
ffi::Error execute(void* stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   std::string_view kernel, Numbers grid, Numbers fields, Numbers places) {
  return guarded(stream, kernel, [&] {
    if (grid.size() != 5 || places.size() != operands.size() + results.size()) {
      throw std::invalid_argument("the call is malformed");
    }
    std::vector<int64_t> job(fields.begin(), fields.end());
    for (size_t i = 0; i < places.size(); ++i) {
      const void* data = i < operands.size()
                             ? operands.get<ffi::AnyBuffer>(i)->untyped_data()
                             : (*results.get<ffi::AnyBuffer>(i - operands.size()))->untyped_data();
      if ((job.at(places[i]) = reinterpret_cast<intptr_t>(data)) % 16) {
        throw std::invalid_argument("a buffer is not aligned to 16 bytes");
      }
    }
    void* parameters[] = {job.data()};
    const std::vector<unsigned> g(grid.begin(), grid.end());
    driver().call("cuLaunchKernel", load(kernel), g[0], g[1], g[2], g[3], 1u, 1u, g[4], stream,
                  parameters, nullptr);
  });
}

template <ffi::ExecutionStage kStage>
auto binding() {
  return ffi::Ffi::Bind<kStage>()
      .template Ctx<ffi::PlatformStream<void*>>()
      .RemainingArgs()
      .RemainingRets()
      .template Attr<std::string_view>("kernel")
      .template Attr<Numbers>("grid")
      .template Attr<Numbers>("fields")
      .template Attr<Numbers>("places");
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxquant_cuda_initialize, initialize,
                              binding<ffi::ExecutionStage::kInitialize>(),
                              {ffi::Traits::kCmdBufferCompatible});

// The trait lets XLA record the call in a CUDA graph with its neighbours.
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxquant_cuda_execute, execute,
                              binding<ffi::ExecutionStage::kExecute>(),
                              {ffi::Traits::kCmdBufferCompatible});

// INTERFACE_VERSION in jaxquant/_backends/cuda/library.py says when to raise this.
extern "C" int jaxquant_cuda_interface_version() { return 1; }

extern "C" void jaxquant_cuda_locate(const char* nvrtc, const char* builtins, const char* root) {
  nvrtc_path = nvrtc, builtins_path = builtins, source_root = root;
}

// What the compiler says of a kernel: its registers and spills, or its errors. It needs no GPU.
extern "C" const char* jaxquant_cuda_report(const char* kernel, int architecture) {
  static thread_local std::string report;
  try {
    report = compile(kernel, architecture).log;
  } catch (const std::exception& error) {
    report = error.what();
  }
  return report.c_str();
}

#pragma GCC visibility pop

}  // namespace jaxquant
