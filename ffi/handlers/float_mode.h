#pragma once

#include <cstdint>

namespace jaxquant {

// XLA's threads flush subnormals to zero. For its lifetime, this gives a thread IEEE arithmetic.
class IeeeFloatMode {
 public:
  IeeeFloatMode() : saved_(read()) { write(kIeee); }
  ~IeeeFloatMode() { write(saved_); }
  IeeeFloatMode(const IeeeFloatMode&) = delete;
  IeeeFloatMode& operator=(const IeeeFloatMode&) = delete;

 private:
#if defined(__x86_64__)
  using Register = uint32_t;
  static constexpr Register kIeee = 0x1f80;  // Only the exception masks are set.
  static Register read() { return __builtin_ia32_stmxcsr(); }
  static void write(Register value) { __builtin_ia32_ldmxcsr(value); }
#elif defined(__aarch64__)
  using Register = uint64_t;
  static constexpr Register kIeee = 0;
  static Register read() {
    Register value;
    asm volatile("mrs %0, fpcr" : "=r"(value));
    return value;
  }
  static void write(Register value) { asm volatile("msr fpcr, %0" : : "r"(value) : "memory"); }
#else
#error "The kernels are for x86-64 and AArch64."
#endif

  Register saved_;
};

}  // namespace jaxquant
