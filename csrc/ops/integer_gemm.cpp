// The matmuls of quantized weights. Compiled once for each kind of integer dot product.
#include "dispatch.h"
#include "gemm/formats/integer.h"
#include "gemm/gemm.h"

namespace surefoot::SUREFOOT_ISA {
namespace {

template <template <class> class Op, class Args>
KernelPtr make_for_bits(int bits, const Args& args) {
  if (bits == 8) return std::make_unique<Op<BlockedGemm<QuantizedFormat<8>>>>(args);
  return std::make_unique<Op<BlockedGemm<QuantizedFormat<4>>>>(args);
}

}  // namespace

extern const IntegerKernels kIntegerKernels;
constinit const IntegerKernels kIntegerKernels = {
    .linear = [](const LinearArgs& args) { return make_for_bits<Linear>(args.weight.bits, args); },
    .grouped_gemm = [](const GroupedGemmArgs& args) { return make_for_bits<GroupedGemm>(args.stack.bits, args); },
};

}  // namespace surefoot::SUREFOOT_ISA
