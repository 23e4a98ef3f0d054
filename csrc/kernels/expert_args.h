// The arguments of the kernels around a mixture of experts. backends/ops/experts.py says what each computes.
#pragma once

#include "kernels/views.h"

namespace surefoot {

struct RouteArgs {
  Matrix<float> logits;
  const float* bias;  // May be null.
  bool sigmoid;
  int groups;
  int kept_groups;
  int group_best;
  bool renormalize;
  float scale;
  Matrix<int32_t> chosen;
  Matrix<float> weights;
  LiveRows live;
};

struct MixArgs {
  Slices<float> parts;
  Matrix<float> weights;
  Matrix<float> shared;  // May be empty.
  Matrix<float> out;
  LiveRows live;
};

}  // namespace surefoot
