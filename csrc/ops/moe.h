// The arguments of the kernels around a mixture of experts. backends/ops/experts.py says what each computes.
#pragma once

#include "runtime/views.h"

namespace surefoot {

enum class ScoringFunc { kSoftmax, kSigmoid, kSqrtSoftplus };

struct MoeTopkArgs {
  Matrix<float> logits;
  const float* bias;  // May be null.
  ScoringFunc score;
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

struct MoeSumArgs {
  Slices<float> parts;
  Matrix<float> weights;
  Matrix<float> shared;  // May be empty.
  Matrix<float> out;
  LiveRows live;
};

}  // namespace surefoot
