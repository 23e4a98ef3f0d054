// RMS norms and the layer norm.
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
  const float* bias = nullptr;  // Only for the layer norm.
};

struct HeadRmsNormArgs {
  Matrix<float> heads;
  const float* weight;
  int head_dim;
  float epsilon;
  LiveRows live;
};

}  // namespace surefoot
