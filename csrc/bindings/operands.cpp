#include "bindings/operands.h"

#include <climits>

namespace surefoot {
namespace {

std::string describe(std::span<const int64_t> sizes) {
  std::string text;
  for (int64_t size : sizes) {
    text += (text.empty() ? "" : ", ") + (size == kAny ? "any" : std::to_string(size));
  }
  return "[" + text + "]";
}

}  // namespace

void Operands::require(bool holds, const char* name, const char* requirement) const {
  if (!holds) throw std::invalid_argument(std::string(op_) + ": " + name + " " + requirement);
}

Tensor Operands::tensor(const char* name, const Operand& operand) {
  std::optional<Tensor> view = operand.is_none() ? std::nullopt : operand.as_tensor();
  require(view.has_value(), name, "must be a tensor on the CPU");
  for (const int64_t size : view->shape) require(size <= INT_MAX, name, "is too large");
  owners_.push_back(view->owner);
  return *std::move(view);
}

Tensor Operands::tensor(const char* name, const Operand& operand, Dtype dtype, Sizes shape) {
  Tensor view = tensor(name, operand);
  require(view.dtype == dtype, name, dtype == Dtype::kFloat32 ? "must be float32" : "must be int32");
  check_shape(name, view, shape);
  return view;
}

void Operands::check_shape(const char* name, const Tensor& view, Sizes shape) const {
  const auto fits = [](int64_t wanted, int64_t size) { return wanted == kAny || wanted == size; };
  if (std::ranges::equal(shape, view.shape, fits)) return;
  require(false, name, ("must have shape " + describe(shape) + ", not " + describe(view.shape)).c_str());
}

void Operands::check_strides(const char* name, const Tensor& view, Sizes strides) const {
  for (size_t i = 0; i < strides.size(); ++i) {
    if (view.shape[i] <= 1 || view.strides[i] == strides.begin()[i]) continue;
    require(false, name, ("must have strides " + describe(strides)).c_str());
  }
}

Dtype Operands::float_dtype(const char* name, const Tensor& view) const {
  require(view.dtype == Dtype::kFloat32 || view.dtype == Dtype::kBFloat16 || view.dtype == Dtype::kFloat16, name,
          "must be float32, bfloat16 or float16");
  return view.dtype;
}

Matrix<float> Operands::activations(const char* name, const Operand& operand) {
  const Matrix<float> view = matrix<float>(name, operand);
  require(view.columns > 0, name, "must have columns");
  return view;
}

Slices<float> Operands::slices(const char* name, const Operand& operand, int rows, int count, int columns) {
  const Tensor view = tensor(name, operand, Dtype::kFloat32, {rows, count, columns});
  require(view.size(1) > 0 && view.size(2) > 0, name, "must have columns");
  require(view.size(2) == 1 || view.strides[2] == 1, name, "must have contiguous rows");
  return {static_cast<float*>(view.data), view.size(0), view.size(1), view.size(2), view.strides[0], view.strides[1]};
}

const float* Operands::vector(const char* name, const Operand& operand, int size) {
  const Tensor view = tensor(name, operand, Dtype::kFloat32, {size});
  check_strides(name, view, {1});
  return static_cast<const float*>(view.data);
}

LiveRows Operands::live_rows(const Operand& operand, int capacity) {
  return {column<int32_t>("live", operand, 1).data, capacity};
}

Graph Operands::finish(KernelPtr kernel) {
  struct Owner {
    KernelPtr kernel;
    std::vector<std::shared_ptr<const void>> tensors;
  };
  const auto owner = std::make_shared<Owner>(Owner{std::move(kernel), std::move(owners_)});
  return {{std::shared_ptr<Kernel>(owner, owner->kernel.get())}};
}

std::span<const Op> all_ops() {
#define SUREFOOT_ENTRY(op, Args)                                           \
  {#op, [](const KernelSet& kernels, std::span<const Operand> arguments) { \
     Operands operands(#op, arguments);                                    \
     return operands.finish(kernels.op(bind_##op(operands)));              \
   }},
  static constexpr Op kOps[] = {SUREFOOT_OPS(SUREFOOT_ENTRY)};
  return kOps;
}

}  // namespace surefoot
