// out = input × weightᵀ + bias, against one matrix or against those of a stack that each row chooses.
#pragma once

#include "gemm/packed_weight.h"

namespace surefoot {

// Fills one matrix of `weight`, which holds zeros, from contiguous [outputs][inputs].
struct PackArgs {
  const void* source;
  Dtype source_dtype;  // The weight's own, unless that is quantized.
  PackedWeight weight;
  int matrix;
};

struct LinearArgs {
  Matrix<float> input;
  PackedWeight weight;
  const float* bias;  // May be null.
  Matrix<float> out;
  LiveRows live;
};

struct GroupedGemmArgs {
  Slices<float> input;
  PackedWeight weight;  // A stack.
  Matrix<int32_t> chosen;
  Slices<float> out;
  LiveRows live;
  const float* bias = nullptr;  // [matrices][outputs]
};

}  // namespace surefoot
