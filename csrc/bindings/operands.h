// Turns the operands of an op into its arguments, checking each tensor's dtype, shape and strides. Nothing but
// module.cpp knows Python, so kernel_check runs these bindings too.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "dispatch.h"
#include "runtime/stream.h"

namespace surefoot {

// As a size, accepts whatever the tensor has.
constexpr int kAny = -1;

struct Tensor {
  void* data;
  Dtype dtype;
  std::span<const int64_t> shape, strides;
  std::shared_ptr<const void> owner;  // Of all the above.

  int size(int axis) const { return static_cast<int>(shape[axis]); }
  bool empty() const { return std::ranges::count(shape, 0) > 0; }
};

// A tensor, a scalar, None, or an object with attributes. module.cpp defines the methods over Python's objects, and
// kernel_check over recorded ones.
struct Operand {
  std::shared_ptr<void> object;  // Null for None.

  bool is_none() const { return !object; }
  Operand attr(const char* name) const;
  int as_int() const;
  float as_float() const;
  bool as_bool() const;
  std::string as_text() const;
  std::optional<Tensor> as_tensor() const;  // Empty unless it is one on the CPU.
};

// Those of one call. Each tensor that is read through this is kept alive with the kernel.
class Operands {
 public:
  using Sizes = std::initializer_list<int64_t>;

  Operands(const char* op, std::span<const Operand> arguments) : op_(op), arguments_(arguments) {}

  // The last `optional` of them are None if the call left them out.
  template <size_t Count>
  std::array<Operand, Count> arguments(size_t optional = 0) const {
    require(Count - optional <= arguments_.size() && arguments_.size() <= Count, "the call",
            "must have one argument for each operand");
    std::array<Operand, Count> all;
    std::copy(arguments_.begin(), arguments_.end(), all.begin());
    return all;
  }

  template <class T>
  Column<T> column(const char* name, const Operand& operand, int size = kAny) {
    const Tensor view = tensor(name, operand, kDtypeOf<T>, {size});
    return {static_cast<T*>(view.data), view.size(0), view.strides[0]};
  }

  template <class T>
  Matrix<T> matrix(const char* name, const Operand& operand, int rows = kAny, int columns = kAny) {
    const Tensor view = tensor(name, operand, kDtypeOf<T>, {rows, columns});
    require(view.size(1) <= 1 || view.strides[1] == 1, name, "must have contiguous rows");
    return {static_cast<T*>(view.data), view.size(0), view.size(1), view.strides[0]};
  }

  // `last` is the enum's greatest value.
  template <class Enum>
  Enum choice(const char* name, const Operand& operand, Enum last) const {
    const int value = operand.as_int();
    require(0 <= value && value <= static_cast<int>(last), name, "must be one that the kernels know");
    return static_cast<Enum>(value);
  }

  // A matrix of floats with at least one column.
  Matrix<float> activations(const char* name, const Operand& operand);
  Slices<float> slices(const char* name, const Operand& operand, int rows = kAny, int count = kAny, int columns = kAny);
  const float* vector(const char* name, const Operand& operand, int size);
  LiveRows live_rows(const Operand& operand, int capacity);

  // For any other layout.
  Tensor tensor(const char* name, const Operand& operand);
  void check_shape(const char* name, const Tensor& view, Sizes shape) const;
  void check_strides(const char* name, const Tensor& view, Sizes strides) const;
  Dtype float_dtype(const char* name, const Tensor& view) const;
  void require(bool holds, const char* name, const char* requirement) const;

  // A graph of this one kernel, which takes over the tensors.
  Graph finish(KernelPtr kernel);

 private:
  template <class T>
  static constexpr Dtype kDtypeOf = std::is_same_v<T, float> ? Dtype::kFloat32 : Dtype::kInt32;

  Tensor tensor(const char* name, const Operand& operand, Dtype dtype, Sizes shape);

  const char* op_;
  std::span<const Operand> arguments_;
  std::vector<std::shared_ptr<const void>> owners_;
};

// Reads the tensor attributes of an object into views.
struct Fields {
  Operands& op;
  Operand owner;

  template <class T>
  void read(Column<T>& view, const char* name, int size) const {
    view = op.column<T>(name, owner.attr(name), size);
  }

  template <class T>
  void read(Matrix<T>& view, const char* name, int rows, int columns = kAny) const {
    view = op.matrix<T>(name, owner.attr(name), rows, columns);
  }
};

// What the bindings of several topics read. Each is defined with its own.
PackedWeight packed_weight(Operands& op, const char* name, const Operand& weight, bool stacked = false);
LatentCache latent_cache(Operands& op, const Operand& cache);
BFloat16* fp8_scales(Operands& op, const Operand& cache, Operands::Sizes shape, Operands::Sizes strides);
Matrix<float> partial_rope_table(Operands& op, const Operand& table, int head_dim);
RequestTable request_table(Operands& op, const Operand& requests);
InputBatch input_batch(Operands& op, const Operand& batch, const RequestTable& table);
RaggedBatch ragged_batch(Operands& op, const Operand& batch, int tokens);

#define SUREFOOT_DECLARATION(op, Args) Args bind_##op(Operands&);
SUREFOOT_OPS(SUREFOOT_DECLARATION)
#undef SUREFOOT_DECLARATION

struct Op {
  const char* name;
  // Checks the operands, and returns a graph of the one call. It computes nothing.
  Graph (*record)(const KernelSet& kernels, std::span<const Operand> arguments);
};

std::span<const Op> all_ops();

}  // namespace surefoot
