#include "dispatch.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#define SUREFOOT_DECLARATION(op, Args) KernelPtr make_##op(const Args&);
#define SUREFOOT_ENTRY(op, Args) make_##op,

// An instruction set for which all of ops/ is compiled.
#define SUREFOOT_FULL_ISA(isa)                                         \
  namespace isa {                                                      \
  SUREFOOT_OPS(SUREFOOT_DECLARATION)                                   \
  constexpr KernelSet kKernels = {#isa, SUREFOOT_OPS(SUREFOOT_ENTRY)}; \
  }

// One that only adds a dot product to another. The GEMMs gain from that, and attention from bfloat16's.
#define SUREFOOT_GEMM_ISA(isa)                         \
  namespace isa {                                      \
  KernelPtr make_linear(const LinearArgs&);            \
  KernelPtr make_grouped_gemm(const GroupedGemmArgs&); \
  constexpr KernelSet kKernels = [] {                  \
    KernelSet kernels = {};                            \
    kernels.linear = make_linear;                      \
    kernels.grouped_gemm = make_grouped_gemm;          \
    return kernels;                                    \
  }();                                                 \
  }

namespace surefoot {

SUREFOOT_FULL_ISA(portable)
#if defined(__x86_64__)
SUREFOOT_FULL_ISA(avx2)
SUREFOOT_GEMM_ISA(avx_vnni)
SUREFOOT_FULL_ISA(avx512)
SUREFOOT_GEMM_ISA(avx512_vnni)
SUREFOOT_GEMM_ISA(avx512_bf16)
namespace avx512_bf16 {
SUREFOOT_DECLARATION(paged_attention, PagedAttentionArgs)
}
#elif defined(__aarch64__)
SUREFOOT_FULL_ISA(neon)
SUREFOOT_GEMM_ISA(neon_dot)
#endif

namespace {

// The kernels of `Base`, but for the GEMMs that are built on a bfloat16 or an integer dot product.
template <const KernelSet& Base, const KernelSet& ForBFloat16, const KernelSet& ForIntegers>
KernelSet combine(const char* name) {
  static constexpr auto serving = [](const PackedWeight& weight) -> const KernelSet& {
    return weight.dot() == Dot::kInteger ? ForIntegers : weight.dot() == Dot::kBFloat16 ? ForBFloat16 : Base;
  };
  KernelSet kernels = Base;
  kernels.name = name;
  kernels.linear = [](const LinearArgs& args) { return serving(args.weight).linear(args); };
  kernels.grouped_gemm = [](const GroupedGemmArgs& args) { return serving(args.weight).grouped_gemm(args); };
  return kernels;
}

#if defined(__x86_64__)

// Not every compiler's `__builtin_cpu_supports` knows it.
bool has_avx_vnni() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax >> 4 & 1;
}

std::vector<KernelSet> find_kernel_sets() {
  // Every processor with AVX2 and FMA has F16C too.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool has_vnni = has_avx512 && __builtin_cpu_supports("avx512vnni");
  std::vector<KernelSet> sets;
  if (has_vnni && __builtin_cpu_supports("avx512bf16")) {
    sets.push_back(combine<avx512::kKernels, avx512_bf16::kKernels, avx512_vnni::kKernels>("avx512_bf16"));
    sets.back().paged_attention = [](const PagedAttentionArgs& args) {
      const bool rounds = args.cache.dtype == Dtype::kBFloat16 || args.cache.scales;
      return rounds ? avx512_bf16::make_paged_attention(args) : avx512::make_paged_attention(args);
    };
  }
  if (has_vnni) sets.push_back(combine<avx512::kKernels, avx512::kKernels, avx512_vnni::kKernels>("avx512_vnni"));
  if (has_avx512) sets.push_back(combine<avx512::kKernels, avx512::kKernels, avx2::kKernels>("avx512"));
  if (has_avx2 && has_avx_vnni())
    sets.push_back(combine<avx2::kKernels, avx2::kKernels, avx_vnni::kKernels>("avx_vnni"));
  if (has_avx2) sets.push_back(avx2::kKernels);
  sets.push_back(portable::kKernels);
  return sets;
}

#elif defined(__aarch64__)

std::vector<KernelSet> find_kernel_sets() {
#if defined(__ARM_FEATURE_DOTPROD)
  const bool has_dot = true;
#elif defined(__linux__)
  const bool has_dot = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
  const bool has_dot = false;
#endif
  std::vector<KernelSet> sets;
  if (has_dot) sets.push_back(combine<neon::kKernels, neon::kKernels, neon_dot::kKernels>("neon_dot"));
  sets.push_back(neon::kKernels);
  sets.push_back(portable::kKernels);
  return sets;
}

#else

std::vector<KernelSet> find_kernel_sets() { return {portable::kKernels}; }

#endif

}  // namespace

const std::vector<KernelSet>& supported_kernel_sets() {
  static const std::vector<KernelSet> sets = find_kernel_sets();
  return sets;
}

}  // namespace surefoot
