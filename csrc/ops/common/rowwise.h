// The kernel of every op that makes each row from that row alone, and the arithmetic that several of them share.
#pragma once

#include <cmath>

#include "runtime/kernel.h"
#include "simd/vec.h"

namespace surefoot::SUREFOOT_ISA {

template <class Args, void (*ComputeRow)(const Args&, int)>
class Rowwise final : public Kernel {
 public:
  Rowwise(const Args& args, int width) : args_(args), task_rows_(ceil_div(kTaskElements, width)) {}

  // One run of rows for each thread, as in a GEMM of many rows, so that they stay in that core's cache.
  int plan(int threads) override {
    rows_ = args_.live.read();
    tasks_ = std::min(ceil_div(rows_, task_rows_), threads);
    return tasks_;
  }

  void run(int task, Scratch&) const override {
    const Range rows = share(rows_, tasks_, task);
    for (int row = rows.begin; row < rows.end; ++row) ComputeRow(args_, row);
  }

 private:
  // Less work than this is done sooner than it is handed to another thread.
  static constexpr int kTaskElements = 8192;

  const Args args_;
  const int task_rows_;
  int rows_ = 0;
  int tasks_ = 0;
};

// `width` is the floats that a row works on.
template <auto ComputeRow, class Args>
KernelPtr rowwise(const Args& args, int width) {
  return std::make_unique<Rowwise<Args, ComputeRow>>(args, width);
}

inline float dot(const float* first, const float* second, int width) {
  Vec sums = splat(0);
  for (int i = 0; i < width; i += kLanes) sums = fma(load(first + i, width - i), load(second + i, width - i), sums);
  return sum_lanes(sums);
}

inline float inverse_rms(float squares, int count, float epsilon) {
  return 1.0f / std::sqrt(squares / static_cast<float>(count) + epsilon);
}

inline void rms_norm(const float* values, const float* weight, int width, float epsilon, float* out) {
  const Vec scale = splat(inverse_rms(dot(values, values, width), width, epsilon));
  for (int i = 0; i < width; i += kLanes) {
    store(out + i, load(values + i, width - i) * scale * load(weight + i, width - i), width - i);
  }
}

}  // namespace surefoot::SUREFOOT_ISA
