#include "handlers/builds.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

#define JQ_DECLARE_BUILD(name)                                                \
  namespace name {                                                            \
  extern const AttentionKernels kAttention;                                   \
  EpilogueKernel apply_epilogue;                                              \
  extern const Kernels kKernels;                                              \
  extern const ProductKernels kFloatProduct, kIntegerProduct, kBinaryProduct; \
  }

namespace jaxquant {

JQ_DECLARE_BUILD(scalar)
JQ_DECLARE_BUILD(avx2)
JQ_DECLARE_BUILD(avx2_vnni)
JQ_DECLARE_BUILD(avx512)
JQ_DECLARE_BUILD(avx512_vnni)
JQ_DECLARE_BUILD(neon)
JQ_DECLARE_BUILD(neon_dotprod)
JQ_DECLARE_BUILD(neon_i8mm)

namespace {

std::vector<Build> find_builds() {
  std::vector<Build> found = {{"scalar", scalar::kKernels, scalar::kFloatProduct,
                               scalar::kIntegerProduct, scalar::kBinaryProduct, scalar::kAttention,
                               scalar::apply_epilogue, true}};
#if defined(__x86_64__)
  // The builtin also asks whether the operating system saves the wide registers. Older compilers
  // do not know it by the names of F16C and AVX-VNNI.
  unsigned eax, ebx, ecx, edx;
  const bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                        __builtin_cpu_supports("bmi2") && has_f16c;
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") &&
                          __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  found.push_back({"avx2", avx2::kKernels, avx2::kFloatProduct, avx2::kIntegerProduct,
                   avx2::kBinaryProduct, avx2::kAttention, avx2::apply_epilogue, has_avx2});
#ifdef JQ_HAS_AVX2_VNNI
  const bool has_avx_vnni = __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & bit_AVXVNNI);
  found.push_back({"avx2+vnni", avx2::kKernels, avx2::kFloatProduct, avx2_vnni::kIntegerProduct,
                   avx2::kBinaryProduct, avx2::kAttention, avx2::apply_epilogue,
                   has_avx2 && has_avx_vnni});
#endif
  found.push_back({"avx512", avx512::kKernels, avx512::kFloatProduct, avx512::kIntegerProduct,
                   avx512::kBinaryProduct, avx512::kAttention, avx512::apply_epilogue, has_avx512});
  found.push_back({"avx512+vnni", avx512::kKernels, avx512::kFloatProduct,
                   avx512_vnni::kIntegerProduct, avx512::kBinaryProduct, avx512::kAttention,
                   avx512::apply_epilogue, has_avx512 && __builtin_cpu_supports("avx512vnni")});
#elif defined(__aarch64__)
#if defined(__linux__)
  const bool has_dotprod = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
  [[maybe_unused]] const bool has_i8mm =
      getauxval(AT_HWCAP2) & (1 << 13);  // HWCAP2_I8MM, which old headers lack.
#elif defined(__ARM_FEATURE_DOTPROD)
  [[maybe_unused]] const bool has_i8mm = false,
                              has_dotprod =
                                  true;  // Part of the platform's baseline, as on every Mac.
#else
  [[maybe_unused]] const bool has_i8mm = false, has_dotprod = false;
#endif
  found.push_back({"neon", neon::kKernels, neon::kFloatProduct, neon::kIntegerProduct,
                   neon::kBinaryProduct, neon::kAttention, neon::apply_epilogue, true});
  found.push_back({"neon+dotprod", neon::kKernels, neon::kFloatProduct,
                   neon_dotprod::kIntegerProduct, neon::kBinaryProduct, neon::kAttention,
                   neon::apply_epilogue, has_dotprod});
#ifdef JQ_HAS_NEON_I8MM
  found.push_back({"neon+i8mm", neon::kKernels, neon::kFloatProduct, neon_i8mm::kIntegerProduct,
                   neon::kBinaryProduct, neon::kAttention, neon::apply_epilogue,
                   has_dotprod && has_i8mm});
#endif
#endif
  return found;
}

}  // namespace

const std::vector<Build>& builds() {
  // Never destroyed: XLA's threads may still run a handler while the process exits.
  static const auto& found = *new std::vector<Build>(find_builds());
  return found;
}

}  // namespace jaxquant
