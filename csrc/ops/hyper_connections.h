// The arguments of the kernels of a residual of several streams. backends/ops/streams.py says what each computes.
#pragma once

#include "runtime/views.h"

namespace surefoot {

constexpr int kMostHyperStreams = 8;

struct WeighStreamsArgs {
  Slices<float> streams;
  const float* probe;
  float epsilon;
  Matrix<float> weights;
  LiveRows live;
};

// A row of weights has one for reading each stream, one for writing each, and then [source][destination].
struct HyperGatesArgs {
  Slices<float> streams;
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
  Slices<float> streams;
  LiveRows live;
};

}  // namespace surefoot
