#include "dispatch.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#define SUREFOOT_DECLARE_ISA(name)             \
  namespace name {                             \
  extern const KernelSet kKernelSet;           \
  extern const IntegerKernels kIntegerKernels; \
  }

namespace surefoot {

SUREFOOT_DECLARE_ISA(portable)
SUREFOOT_DECLARE_ISA(avx2)
SUREFOOT_DECLARE_ISA(avx512)
SUREFOOT_DECLARE_ISA(avx512_bf16)
SUREFOOT_DECLARE_ISA(avx512_vnni)
SUREFOOT_DECLARE_ISA(neon)
SUREFOOT_DECLARE_ISA(neon_dot)

std::vector<const KernelSet*> supported_kernel_sets() {
  std::vector<const KernelSet*> sets;
#if defined(__x86_64__)
  // Every processor with AVX2 and FMA has F16C too.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (has_avx512 && __builtin_cpu_supports("avx512bf16")) sets.push_back(&avx512_bf16::kKernelSet);
  if (has_avx512) sets.push_back(&avx512::kKernelSet);
  if (has_avx2) sets.push_back(&avx2::kKernelSet);
#elif defined(__aarch64__)
  sets.push_back(&neon::kKernelSet);
#endif
  sets.push_back(&portable::kKernelSet);
  return sets;
}

const IntegerKernels& integer_kernels(const KernelSet& kernels) {
  if (&kernels == &portable::kKernelSet) return portable::kIntegerKernels;
#if defined(__x86_64__)
  const bool vnni = &kernels != &avx2::kKernelSet && __builtin_cpu_supports("avx512vnni");
  return vnni ? avx512_vnni::kIntegerKernels : avx2::kIntegerKernels;
#elif defined(__ARM_FEATURE_DOTPROD)
  return neon_dot::kIntegerKernels;
#elif defined(__aarch64__) && defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? neon_dot::kIntegerKernels : neon::kIntegerKernels;
#elif defined(__aarch64__)
  return neon::kIntegerKernels;
#else
  return portable::kIntegerKernels;
#endif
}

}  // namespace surefoot
