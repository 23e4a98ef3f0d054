#include "kernels/isa.h"

#define SUREFOOT_DECLARE_ISA(name)   \
  namespace name {                   \
  extern const KernelSet kKernelSet; \
  }

namespace surefoot {

SUREFOOT_DECLARE_ISA(portable)
SUREFOOT_DECLARE_ISA(avx2)
SUREFOOT_DECLARE_ISA(avx512)
SUREFOOT_DECLARE_ISA(avx512_bf16)
SUREFOOT_DECLARE_ISA(neon)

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

}  // namespace surefoot
