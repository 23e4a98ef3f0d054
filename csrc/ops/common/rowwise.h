// The kernels that make each row from that row alone.
#pragma once

#include <cmath>

#include "ops/activation.h"
#include "runtime/kernel.h"
#include "simd/vec.h"

namespace surefoot::SUREFOOT_ISA {

template <class Args, void (*ComputeRow)(const Args&, int)>
class Rowwise final : public Kernel {
 public:
  Rowwise(const Args& args, int width) : args_(args), task_rows_(ceil_div(kTaskElements, width)) {}

  int plan(int) override {
    rows_ = args_.live.read();
    tasks_ = ceil_div(rows_, task_rows_);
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

inline void layer_norm(const float* values, const float* weight, const float* bias, int width, float epsilon,
                       float* out) {
  Vec sums = splat(0);
  for (int i = 0; i < width; i += kLanes) sums = sums + load(values + i, width - i);
  const Vec mean = splat(sum_lanes(sums) / static_cast<float>(width));
  for (int i = 0; i < width; i += kLanes) store(out + i, load(values + i, width - i) - mean, width - i);
  rms_norm(out, weight, width, epsilon, out);
  for (int i = 0; i < width; i += kLanes)
    store(out + i, load(out + i, width - i) + load(bias + i, width - i), width - i);
}

inline void add_row(const AddArgs& args, int row) {
  const int width = args.out.columns;
  for (int i = 0; i < width; i += kLanes) {
    Vec sum = load(args.second[row] + i, width - i);
    if (args.first.data) sum = sum + load(args.first[row] + i, width - i);
    store(args.out[row] + i, sum * splat(args.scale), width - i);
  }
}

inline void fused_add_rms_norm_row(const FusedAddNormArgs& args, int row) {
  if (args.hidden.data) add_row({args.hidden, args.residual, 1, args.residual, args.live}, row);
  if (args.bias) {
    return layer_norm(args.residual[row], args.weight, args.bias, args.out.columns, args.epsilon, args.out[row]);
  }
  rms_norm(args.residual[row], args.weight, args.out.columns, args.epsilon, args.out[row]);
}

inline void head_rms_norm_row(const HeadRmsNormArgs& args, int row) {
  for (float* head = args.heads[row]; head < args.heads[row] + args.heads.columns; head += args.head_dim) {
    rms_norm(head, args.weight, args.head_dim, args.epsilon, head);
  }
}

SUREFOOT_INLINE Vec swiglu(const Vec& gate, const Vec& up, const Bounds& bounds) {
  if (bounds.kind == Bounds::kNone) return silu(gate) * up;
  if (bounds.kind == Bounds::kSoft) return soft_bound(gate, bounds.gate) * sigmoid(gate) * soft_bound(up, bounds.up);
  return silu(min(splat(bounds.gate), gate)) * max(splat(-bounds.up), min(splat(bounds.up), up));
}

inline void silu_and_mul_row(const SiluAndMulArgs& args, int row) {
  const int width = args.out.columns;
  for (int i = 0; i < width; i += kLanes) {
    const Vec gate = load(args.gate_up[row] + i, width - i);
    const Vec up = load(args.gate_up[row] + width + i, width - i);
    store(args.out[row] + i, swiglu(gate, up, args.bounds), width - i);
  }
}

// Abramowitz and Stegun's formula 26.2.17, which is within 1e-7.
SUREFOOT_INLINE Vec normal_distribution(const Vec& vec) {
  constexpr float kSeries[] = {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f};
  const Vec t = splat(1) / fma(max(vec, splat(0) - vec), splat(0.2316419f), splat(1));
  Vec series = splat(1.330274429f);
  for (float coefficient : kSeries) series = fma(series, t, splat(coefficient));
  const Vec tail = series * t * exp(vec * vec * splat(-0.5f)) * splat(0.39894228f);
  return map([](Register x, Register beyond) { return x < broadcast(0) ? beyond : broadcast(1) - beyond; }, vec, tail);
}

SUREFOOT_INLINE Vec gate_factor(const Vec& gate, GateArgs::Kind kind) {
  if (kind == GateArgs::kNormal) return normal_distribution(gate);
  return kind == GateArgs::kSilu ? silu(gate) : sigmoid(gate);
}

inline void gate_row(const GateArgs& args, int row) {
  const int width = args.values.columns;
  for (int i = 0; i < width; i += kLanes) {
    const Vec gate = args.gates.columns == 1 ? splat(*args.gates[row]) : load(args.gates[row] + i, width - i);
    const Vec factor = gate_factor(gate, args.kind);
    store(args.values[row] + i, load(args.values[row] + i, width - i) * factor, width - i);
  }
}

inline void gather_row(const GatherArgs& args, int row) {
  std::copy_n(args.source.at("the gathered row", args.indices[row]), args.out.columns, args.out[row]);
}

inline KernelPtr make_fused_add_rms_norm(const FusedAddNormArgs& args) {
  return std::make_unique<Rowwise<FusedAddNormArgs, fused_add_rms_norm_row>>(args, args.out.columns);
}

inline KernelPtr make_head_rms_norm(const HeadRmsNormArgs& args) {
  return std::make_unique<Rowwise<HeadRmsNormArgs, head_rms_norm_row>>(args, args.heads.columns);
}

inline KernelPtr make_add(const AddArgs& args) {
  return std::make_unique<Rowwise<AddArgs, add_row>>(args, args.out.columns);
}

inline KernelPtr make_silu_and_mul(const SiluAndMulArgs& args) {
  return std::make_unique<Rowwise<SiluAndMulArgs, silu_and_mul_row>>(args, args.gate_up.columns);
}

inline KernelPtr make_gather(const GatherArgs& args) {
  return std::make_unique<Rowwise<GatherArgs, gather_row>>(args, args.out.columns);
}

inline KernelPtr make_gate(const GateArgs& args) {
  return std::make_unique<Rowwise<GateArgs, gate_row>>(args, args.values.columns);
}

}  // namespace surefoot::SUREFOOT_ISA
