// out = input × weightᵀ + bias, against one matrix or against those of a stack that each row chooses.
#pragma once

#include "gemm/packed_weight.h"

namespace surefoot {

// The quantized types of GGUF, by ggml's numbers.
enum class GgufType {
  kNone = 0,
  kQ4_0 = 2,
  kQ4_1 = 3,
  kQ5_0 = 6,
  kQ5_1 = 7,
  kQ8_0 = 8,
  kQ3_K = 11,
  kQ4_K = 12,
  kQ5_K = 13,
  kQ6_K = 14,
  kIq4Nl = 20,
  kIq4Xs = 23,
  kMxfp4 = 39,
};

// Fills one matrix of `weight`, which holds zeros, from contiguous [outputs][inputs].
struct PackArgs {
  const void* source;
  Dtype source_dtype;  // The weight's own, unless that is quantized.
  PackedWeight weight;
  int matrix;
  // With a type, the source is [outputs][row_bytes] of its blocks.
  GgufType gguf_type = GgufType::kNone;
  int row_bytes = 0;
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
