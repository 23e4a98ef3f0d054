// The matmuls of weights that are floats, scaled or not. Those quantized to integers are passed on.
#include "gemm/gemm.h"

#include "dispatch.h"
#include "gemm/formats/block_scaled.h"
#include "gemm/formats/float.h"
#include "ops/makers.h"

namespace surefoot::SUREFOOT_ISA {

extern const KernelSet kKernelSet;

namespace {

template <template <class> class Op, class Args>
KernelPtr make_for(const PackedWeight& weight, const Args& args) {
  if (weight.scaled_group) {
#ifdef SUREFOOT_BF16_DOT
    if (weight.dtype == Dtype::kBFloat16) return std::make_unique<Op<ScaledProduct<PairTerms>>>(args);
#endif
    return std::make_unique<Op<ScaledProduct<FloatTerms>>>(args);
  }
  return with_element_type(weight.dtype, [&]<class Element>(Element) -> KernelPtr {
    return std::make_unique<Op<BlockedGemm<WeightFormat<Element>>>>(args);
  });
}

}  // namespace

KernelPtr make_linear(const LinearArgs& args) {
  if (args.weight.has_integers()) return integer_kernels(kKernelSet).linear(args);
  return make_for<Linear>(args.weight, args);
}

KernelPtr make_grouped_gemm(const GroupedGemmArgs& args) {
  if (args.stack.has_integers()) return integer_kernels(kKernelSet).grouped_gemm(args);
  return make_for<GroupedGemm>(args.stack, args);
}

}  // namespace surefoot::SUREFOOT_ISA
