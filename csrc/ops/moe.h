// The ops around a mixture of experts: choosing each row's experts, and summing what they give. Between the two comes
// grouped_gemm.
#pragma once

#include "runtime/views.h"

namespace surefoot {

enum class ScoringFunc { kSoftmax, kSigmoid, kSqrtSoftplus };

struct MoeTopkArgs {
  Matrix<float> logits;
  const float* bias;  // May be null.
  ScoringFunc scoring_func;
  int groups;
  int kept_groups;
  int group_best;
  bool renormalize;
  float scale;
  Matrix<int32_t> chosen;
  Matrix<float> weights;
  LiveRows live;
  int always = 0;                        // This many experts, the last ones, are among every row's choices.
  bool preset = false;                   // If so, `chosen` is given and only the weights are wanted.
  const float* expert_scales = nullptr;  // Each multiplies its expert's weight.
};

struct MoeSumArgs {
  Slices<float> parts;
  Matrix<float> weights;
  Matrix<float> shared;  // May be empty.
  Matrix<float> out;
  LiveRows live;
};

}  // namespace surefoot
