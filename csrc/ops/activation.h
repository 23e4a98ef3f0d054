// The arguments of the kernels that go row by row. backends/ops/rowwise.py says what each computes.
#pragma once

#include "runtime/views.h"

namespace surefoot {

struct FusedAddNormArgs {
  Matrix<float> hidden;  // May be empty.
  Matrix<float> residual;
  const float* weight;
  float epsilon;
  Matrix<float> out;
  LiveRows live;
  const float* bias = nullptr;  // With one it is a layer norm, which first takes the mean away.
};

struct HeadRmsNormArgs {
  Matrix<float> heads;
  const float* weight;
  int head_dim;
  float epsilon;
  LiveRows live;
};

struct AddArgs {
  Matrix<float> first;  // May be empty.
  Matrix<float> second;
  float scale;
  Matrix<float> out;
  LiveRows live;
};

struct Bounds {
  enum Kind { kNone, kClamp, kSoft } kind = kNone;
  float gate = 0;
  float up = 0;
};

struct SiluAndMulArgs {
  Matrix<float> gate_up;
  Bounds bounds;
  Matrix<float> out;
  LiveRows live;
};

struct GateArgs {
  Matrix<float> values;
  Matrix<float> gates;                          // As wide as the values, or one column.
  enum Kind { kSigmoid, kSilu, kNormal } kind;  // The last is the standard normal distribution function.
  LiveRows live;
};

struct GatherArgs {
  Matrix<float> source;
  Column<int32_t> indices;
  Matrix<float> out;
  LiveRows live;
};

}  // namespace surefoot
