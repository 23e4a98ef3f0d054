// The matmuls of weights that are floats. Quantized ones are passed on.
#include "kernels/isa.h"
#include "kernels/makers.h"
#include "kernels/matmul.h"
#include "kernels/weight_formats.h"

namespace surefoot::SUREFOOT_ISA {

extern const KernelSet kKernelSet;

namespace {

template <template <class> class Product, class Args>
KernelPtr make_for_dtype(Dtype dtype, const Args& args) {
  return with_element_type(dtype, [&]<class Element>(Element) -> KernelPtr {
    return std::make_unique<Product<WeightFormat<Element>>>(args);
  });
}

}  // namespace

KernelPtr make_linear(const LinearArgs& args) {
  if (args.weight.bits) return integer_kernels(kKernelSet).linear(args);
  return make_for_dtype<Linear>(args.weight.dtype, args);
}

KernelPtr make_grouped_linear(const GroupedLinearArgs& args) {
  if (args.stack.bits) return integer_kernels(kKernelSet).grouped_linear(args);
  return make_for_dtype<GroupedLinear>(args.stack.dtype, args);
}

}  // namespace surefoot::SUREFOOT_ISA
