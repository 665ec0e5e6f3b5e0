// Wraps a handler so that each of its buffers touches a page that cannot be accessed. XLA's own
// buffers have neighbours, in which a stray access goes unnoticed. See tools/sanitize.sh.

#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <list>
#include <utility>

#include "handlers/formats.h"

namespace {

// For its lifetime, a buffer's data lies between two such pages, flush with one of them.
class Moved {
 public:
  Moved(void* buffer, bool is_result, bool at_end)
      : buffer_(static_cast<XLA_FFI_Buffer*>(buffer)), home_(buffer_->data), is_result_(is_result) {
    size_t bits = jaxquant::element_bits(xla::ffi::DataType(buffer_->dtype));
    for (int64_t i = 0; i < buffer_->rank; ++i) bits *= buffer_->dims[i];
    bytes_ = (bits + 7) / 8;
    const size_t page = sysconf(_SC_PAGESIZE), usable = (bytes_ / page + 1) * page;
    mapped_ = usable + 2 * page;
    pages_ = static_cast<char*>(mmap(nullptr, mapped_, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0));
    if (pages_ == MAP_FAILED || mprotect(pages_ + page, usable, PROT_READ | PROT_WRITE)) abort();
    buffer_->data = pages_ + page + (at_end ? usable - bytes_ : 0);
    if (is_result) {
      std::memset(buffer_->data, 0xa5, bytes_);  // Shows bytes that the kernel leaves unwritten.
    } else {
      if (bytes_) std::memcpy(buffer_->data, home_, bytes_);
      if (mprotect(pages_ + page, usable, PROT_READ)) abort();
    }
  }

  ~Moved() {
    if (is_result_ && bytes_) std::memcpy(home_, buffer_->data, bytes_);
    buffer_->data = home_;
    munmap(pages_, mapped_);
  }

 private:
  XLA_FFI_Buffer* buffer_;
  void* home_;
  bool is_result_;
  size_t bytes_, mapped_;
  char* pages_;
};

constexpr int kSlots = 16;
XLA_FFI_Handler* handlers[kSlots];

template <int kSlot>
XLA_FFI_Error* guarded(XLA_FFI_CallFrame* frame) {
  for (const bool at_end : {false, true}) {
    std::list<Moved> moved;
    for (int64_t i = 0; i < frame->args.size; ++i)
      moved.emplace_back(frame->args.args[i], false, at_end);
    for (int64_t i = 0; i < frame->rets.size; ++i)
      moved.emplace_back(frame->rets.rets[i], true, at_end);
    if (XLA_FFI_Error* error = handlers[kSlot](frame)) return error;
  }
  return nullptr;
}

template <int... kAll>
XLA_FFI_Handler* wrapper(int slot, std::integer_sequence<int, kAll...>) {
  return std::array{guarded<kAll>...}.at(slot);
}

}  // namespace

extern "C" XLA_FFI_Handler* with_guard_pages(XLA_FFI_Handler* handler) {
  static int used = 0;
  XLA_FFI_Handler* wrapped = wrapper(used, std::make_integer_sequence<int, kSlots>{});
  handlers[used++] = handler;
  return wrapped;
}
