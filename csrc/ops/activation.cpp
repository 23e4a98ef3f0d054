#include "ops/activation.h"

#include "ops/common/rowwise.h"

namespace surefoot::SUREFOOT_ISA {
namespace {

// (1 + tanh(x)) / 2 is the sigmoid of 2x.
SUREFOOT_INLINE Vec gelu_tanh(Vec x) { return x * sigmoid(x * (x * x * splat(0.0713548163f) + splat(1.59576912f))); }

SUREFOOT_INLINE Vec activate(Vec gate, Vec up, const Activation& activation) {
  const auto [function, gate_bound, up_bound, alpha] = activation;
  if (function == ActFn::kSitu) return soft_bound(gate, gate_bound) * sigmoid(gate) * soft_bound(up, up_bound);
  gate = min(splat(gate_bound), gate);
  up = max(splat(-up_bound), min(splat(up_bound), up));
  if (function == ActFn::kSilu) return silu(gate) * up;
  if (function == ActFn::kSwigluOai) return gate * sigmoid(gate * splat(alpha)) * (up + splat(1));
  return gelu_tanh(gate) * up;
}

void act_and_mul_row(const ActAndMulArgs& args, int row) {
  const int width = args.out.columns / args.parts;
  for (int first = 0; first < args.out.columns; first += width) {
    const float* gates = args.gate_up[row] + 2 * first;
    for (int i = 0; i < width; i += kLanes) {
      const Vec gate = load(gates + i, width - i), up = load(gates + width + i, width - i);
      store(args.out[row] + first + i, activate(gate, up, args.activation), width - i);
    }
  }
}

void gate_row(const GateArgs& args, int row) {
  const int width = args.values.columns;
  for (int i = 0; i < width; i += kLanes) {
    const Vec gate = args.gates.columns == 1 ? splat(*args.gates[row]) : load(args.gates[row] + i, width - i);
    const Vec factor = args.silu ? silu(gate) : sigmoid(gate);
    store(args.values[row] + i, load(args.values[row] + i, width - i) * factor, width - i);
  }
}

// Abramowitz and Stegun's formula 26.2.17, which is within 1e-7.
SUREFOOT_INLINE Vec normal_cdf(const Vec& vec) {
  constexpr float kSeries[] = {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f};
  const Vec t = splat(1) / fma(max(vec, splat(0) - vec), splat(0.2316419f), splat(1));
  Vec series = splat(1.330274429f);
  for (float coefficient : kSeries) series = fma(series, t, splat(coefficient));
  const Vec tail = series * t * exp(vec * vec * splat(-0.5f)) * splat(0.39894228f);
  return map([](Register x, Register beyond) { return x < broadcast(0) ? beyond : broadcast(1) - beyond; }, vec, tail);
}

void gelu_row(const GeluArgs& args, int row) {
  const int width = args.values.columns;
  for (int i = 0; i < width; i += kLanes) {
    const Vec values = load(args.values[row] + i, width - i);
    store(args.values[row] + i, args.tanh ? gelu_tanh(values) : values * normal_cdf(values), width - i);
  }
}

void soft_cap_row(const SoftCapArgs& args, int row) {
  const int width = args.logits.columns;
  for (int i = 0; i < width; i += kLanes) {
    Vec logits = load(args.logits[row] + i, width - i) * splat(args.multiplier);
    if (args.cap > 0) logits = soft_bound(logits, args.cap);
    store(args.logits[row] + i, logits, width - i);
  }
}

void add_row(const AddArgs& args, int row) {
  const int width = args.out.columns;
  for (int i = 0; i < width; i += kLanes) {
    Vec sum = load(args.second[row] + i, width - i);
    if (args.first.data) sum = sum + load(args.first[row] + i, width - i);
    store(args.out[row] + i, sum * splat(args.scale), width - i);
  }
}

}  // namespace

KernelPtr make_act_and_mul(const ActAndMulArgs& args) { return rowwise<act_and_mul_row>(args, args.gate_up.columns); }

KernelPtr make_gate(const GateArgs& args) { return rowwise<gate_row>(args, args.values.columns); }

KernelPtr make_gelu(const GeluArgs& args) { return rowwise<gelu_row>(args, args.values.columns); }

KernelPtr make_soft_cap(const SoftCapArgs& args) { return rowwise<soft_cap_row>(args, args.logits.columns); }

KernelPtr make_add(const AddArgs& args) { return rowwise<add_row>(args, args.out.columns); }

}  // namespace surefoot::SUREFOOT_ISA
