#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <memory>
#include <string>
#include <vector>

#include "dispatch.h"
#include "runtime/stream.h"

namespace surefoot {

namespace nb = nanobind;

// Turns the tensors of one op into views, checking dtype, shape and strides, and keeps their memory alive.
// A size of kAny accepts whatever the tensor has.
class Operands {
 public:
  static constexpr int kAny = -1;

  explicit Operands(const char* op) : op_(op) {}

  template <class T>
  Column<T> column(const char* name, nb::handle tensor, int size = kAny) {
    const Array array = take(name, tensor, nb::dtype<T>(), {size});
    return {static_cast<T*>(array.data()), static_cast<int>(array.shape(0)), array.stride(0)};
  }

  template <class T>
  Matrix<T> matrix(const char* name, nb::handle tensor, int rows = kAny, int columns = kAny) {
    const Array array = take(name, tensor, nb::dtype<T>(), {rows, columns});
    require(array.shape(1) <= 1 || array.stride(1) == 1, name, "must have contiguous rows");
    return {static_cast<T*>(array.data()), static_cast<int>(array.shape(0)), static_cast<int>(array.shape(1)),
            array.stride(0)};
  }

  // A matrix of floats with at least one column.
  Matrix<float> activations(const char* name, nb::handle tensor);
  Slices<float> slices(const char* name, nb::handle tensor, int rows = kAny, int count = kAny, int columns = kAny);
  const float* vector(const char* name, nb::handle tensor, int size);
  LiveRows live_rows(nb::handle tensor, int capacity);
  PackedWeight weight(nb::handle weight);
  PackedWeight stack(nb::handle weights);
  PackArgs packing(nb::handle source, nb::handle weights, int matrix);
  LatentCache latent_cache(nb::handle cache);
  CompressedKV compressed(nb::handle compressed);
  RaggedBatch ragged_batch(nb::handle step, int tokens);
  LoraWeights factor(const char* name, nb::handle tensor, int matrices, int lines, int width);
  KVCache cache(nb::handle cache);

  void require(bool holds, const char* name, const char* requirement) const;
  // A graph of this one kernel, which takes over the tensors.
  Graph finish(KernelPtr kernel);

 private:
  using Array = nb::ndarray<nb::device::cpu>;
  using Sizes = std::initializer_list<int64_t>;

  Array take(const char* name, nb::handle tensor);
  Array take(const char* name, nb::handle tensor, nb::dlpack::dtype dtype, Sizes shape);
  void check_shape(const char* name, const Array& array, Sizes shape) const;
  void check_strides(const char* name, const Array& array, Sizes strides) const;
  PackedWeight packed(nb::handle weight, bool stacked);
  Dtype float_dtype(const char* name, const Array& array) const;

  const char* op_;
  std::vector<Array> arrays_;
};

// Each op checks its operands and returns a graph of one kernel call. It computes nothing.
void bind_matmul_ops(nb::class_<KernelSet>& kernels);
void bind_rowwise_ops(nb::class_<KernelSet>& kernels);
void bind_attention_ops(nb::class_<KernelSet>& kernels);
void bind_expert_ops(nb::class_<KernelSet>& kernels);
void bind_latent_ops(nb::class_<KernelSet>& kernels);
void bind_state_ops(nb::class_<KernelSet>& kernels);
void bind_stream_ops(nb::class_<KernelSet>& kernels);
void bind_summary_ops(nb::class_<KernelSet>& kernels);
void bind_adapter_ops(nb::class_<KernelSet>& kernels);
void bind_block_ops(nb::class_<KernelSet>& kernels);
void bind_request_ops(nb::class_<KernelSet>& kernels);
void bind_audio_ops(nb::class_<KernelSet>& kernels);

}  // namespace surefoot
