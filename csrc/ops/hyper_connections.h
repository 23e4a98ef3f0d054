// Hyper-connections: a token has several residuals, [rows][residuals][width]. moe_sum reads a sublayer's input from
// them.
#pragma once

#include "runtime/views.h"

namespace surefoot {

constexpr int kMostResiduals = 8;

struct WeighResidualsArgs {
  Slices<float> residuals;
  const float* probe;
  float epsilon;
  Matrix<float> weights;
  LiveRows live;
};

// A row of weights has one for reading each residual, one for writing each, and then [source][destination].
struct HyperGatesArgs {
  Slices<float> residuals;
  const float* scales;
  const float* biases;
  float norm_epsilon;
  float epsilon;
  int rounds;
  Matrix<float> logits;
  LiveRows live;
};

struct HyperWriteArgs {
  Matrix<float> hidden;
  Matrix<float> weights;
  Slices<float> residuals;
  LiveRows live;
};

}  // namespace surefoot
