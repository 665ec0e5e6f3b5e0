// Loads the kernel library that its argument names, and makes the calls that stand_in.cc sends to
// its standard input. It plays XLA's part, and is stricter about memory than XLA.

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <limits>
#include <list>
#include <thread>

#include "channel.h"

struct XLA_FFI_Error {
  XLA_FFI_Error_Code code = XLA_FFI_Error_Code_OK;
  std::string message;
};

namespace {

void require(bool condition, const char* failure) {
  if (condition) return;
  std::fprintf(stderr, "%s\n", failure);
  std::abort();
}

// For its lifetime, a buffer's data lies between two pages that cannot be accessed, flush with one
// of them. XLA's own buffers have neighbours, in which a stray access goes unnoticed.
class Guarded {
 public:
  Guarded(XLA_FFI_Buffer& buffer, bool is_result, bool at_end)
      : buffer_(buffer), home_(buffer.data), is_result_(is_result), bytes_(bytes_of(buffer)) {
    const size_t page = sysconf(_SC_PAGESIZE), usable = (bytes_ / page + 1) * page;
    mapped_ = usable + 2 * page;
    pages_ = static_cast<char*>(mmap(nullptr, mapped_, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0));
    require(pages_ != MAP_FAILED, "mmap failed.");
    const auto allow = [&](int access) {
      require(mprotect(pages_ + page, usable, access) == 0, "mprotect failed.");
    };
    allow(PROT_READ | PROT_WRITE);
    buffer.data = pages_ + page + (at_end ? usable - bytes_ : 0);
    if (is_result) {
      std::memset(buffer.data, 0xa5, bytes_);  // Shows bytes that the kernel leaves unwritten.
    } else {
      std::memcpy(buffer.data, home_, bytes_);
      allow(PROT_READ);
    }
  }

  ~Guarded() {
    if (is_result_) std::memcpy(home_, buffer_.data, bytes_);
    buffer_.data = home_;
    munmap(pages_, mapped_);
  }

 private:
  XLA_FFI_Buffer& buffer_;
  void* home_;
  bool is_result_;
  size_t bytes_, mapped_;
  char* pages_;
};

// As XLA's threads do.
void flush_subnormals() {
#if defined(__x86_64__)
  __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);
#else
  asm volatile("msr fpcr, %0" : : "r"(uint64_t(1) << 24));
#endif
}

bool flushes_subnormals() {
  const volatile float smallest = std::numeric_limits<float>::denorm_min();
  return smallest * 2 == 0;
}

void (*delete_state)(void*);
void* state;

XLA_FFI_Api make_api() {
  XLA_FFI_Api api = {};
  api.XLA_FFI_Error_Create = [](XLA_FFI_Error_Create_Args* args) {
    return new XLA_FFI_Error{args->errc, args->message};
  };
  api.XLA_FFI_Type_Register = [](auto* args) -> XLA_FFI_Error* {
    args->type_id->type_id = 1;
    delete_state = args->type_info->deleter;
    return nullptr;
  };
  api.XLA_FFI_State_Set = [](auto* args) -> XLA_FFI_Error* {
    if (state) delete_state(state);
    state = args->state;
    return nullptr;
  };
  api.XLA_FFI_State_Get = [](auto* args) -> XLA_FFI_Error* {
    args->state = state;
    return nullptr;
  };
  api.XLA_FFI_ThreadPool_NumThreads = [](auto* args) -> XLA_FFI_Error* {
    *args->num_threads = 3;
    return nullptr;
  };
  api.XLA_FFI_ThreadPool_Schedule = [](auto* args) -> XLA_FFI_Error* {
    std::thread([task = args->task, data = args->data] {
      flush_subnormals();
      task(data);
    }).detach();
    return nullptr;
  };
  return api;
}

XLA_FFI_Error call(XLA_FFI_Handler* instantiate, XLA_FFI_Handler* handler,
                   XLA_FFI_CallFrame* frame) {
  static const XLA_FFI_Api api = make_api();
  frame->api = &api;
  XLA_FFI_CallFrame first = *frame;
  first.stage = XLA_FFI_ExecutionStage_INSTANTIATE;
  first.args.size = first.rets.size = 0;
  if (const std::unique_ptr<XLA_FFI_Error> error{instantiate(&first)}) return *error;
  for (const bool at_end : {false, true}) {
    std::list<Guarded> buffers;
    for (int64_t i = 0; i < frame->args.size; ++i)
      buffers.emplace_back(buffer_at(frame->args.args[i]), false, at_end);
    for (int64_t i = 0; i < frame->rets.size; ++i)
      buffers.emplace_back(buffer_at(frame->rets.rets[i]), true, at_end);
    const std::unique_ptr<XLA_FFI_Error> error(handler(frame));
    require(flushes_subnormals(), "The handler did not restore the float mode.");
    if (error) return *error;
  }
  return {};
}

void tests_ended() { std::_Exit(0); }

void serve(void* library) {
  Channel in(STDIN_FILENO, Channel::kReceive, tests_ended);
  Channel out(STDIN_FILENO, Channel::kSend, tests_ended);
  Request kind;
  std::string name;
  in.value(kind);
  in.text(name);
  void* function = dlsym(library, name.c_str());
  require(function, dlerror());
  if (kind == Request::kString) {
    std::string answer = reinterpret_cast<const char* (*)()>(function)();
    return out.text(answer);
  }
  XLA_FFI_CallFrame* frame;
  in.frame(frame);
  auto* instantiate = reinterpret_cast<XLA_FFI_Handler*>(dlsym(library, "jaxquant_instantiate"));
  XLA_FFI_Error error = call(instantiate, reinterpret_cast<XLA_FFI_Handler*>(function), frame);
  out.value(error.code);
  out.text(error.message);
  out.results(frame->rets);
}

}  // namespace

int main(int, char** arguments) {
  void* library = dlopen(arguments[1], RTLD_NOW);
  require(library, dlerror());
  flush_subnormals();
  for (;;) serve(library);
}
