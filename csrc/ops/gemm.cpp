#include "gemm/gemm.h"

#include "gemm/formats/block_scaled.h"
#include "gemm/formats/float.h"
#ifdef SUREFOOT_INTEGERS
#include "gemm/formats/integer.h"
#endif

namespace surefoot::SUREFOOT_ISA {
namespace {

template <template <class> class Op, class Args>
KernelPtr make_for(const Args& args) {
  const PackedWeight& weight = args.weight;
#ifdef SUREFOOT_INTEGERS
  if (weight.has_integers() && weight.bits == 8) return std::make_unique<Op<BlockedGemm<QuantizedFormat<8>>>>(args);
  if (weight.has_integers()) return std::make_unique<Op<BlockedGemm<QuantizedFormat<4>>>>(args);
#endif
#if defined(SUREFOOT_QUAD_DOT)
  throw std::logic_error("this instruction set has no micro-kernel for the format");
#elif defined(SUREFOOT_BF16_DOT)
  if (weight.scaled_group) return std::make_unique<Op<ScaledProduct<PairTerms>>>(args);
  return std::make_unique<Op<BlockedGemm<WeightFormat<BFloat16>>>>(args);
#else
  if (weight.scaled_group) return std::make_unique<Op<ScaledProduct<FloatTerms>>>(args);
  return with_element_type(weight.dtype, [&]<class Element>(Element) -> KernelPtr {
    return std::make_unique<Op<BlockedGemm<WeightFormat<Element>>>>(args);
  });
#endif
}

}  // namespace

KernelPtr make_linear(const LinearArgs& args) { return make_for<Linear>(args); }

KernelPtr make_grouped_gemm(const GroupedGemmArgs& args) { return make_for<GroupedGemm>(args); }

}  // namespace surefoot::SUREFOOT_ISA
