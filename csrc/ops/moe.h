// The arguments of the kernels around a mixture of experts. backends/ops/experts.py says what each computes.
#pragma once

#include "runtime/views.h"

namespace surefoot {

enum class Score { kSoftmax, kSigmoid, kSqrtSoftplus };

struct RouteArgs {
  Matrix<float> logits;
  const float* bias;  // May be null.
  Score score;
  int groups;
  int kept_groups;
  int group_best;
  bool renormalize;
  float scale;
  Matrix<int32_t> chosen;
  Matrix<float> weights;
  LiveRows live;
  int always = 0;
  bool preset = false;
};

struct MixArgs {
  Slices<float> parts;
  Matrix<float> weights;
  Matrix<float> shared;  // May be empty.
  Matrix<float> out;
  LiveRows live;
};

}  // namespace surefoot
