#include "ops/hyper_connections.h"

#include "ops/common/rowwise.h"
#include "simd/elementary.h"

namespace surefoot::SUREFOOT_ISA {
namespace {

void softmax(float* values, int count) {
  const float peak = *std::max_element(values, values + count);
  float total = 0;
  for (int i = 0; i < count; ++i) total += values[i] = exp(values[i] - peak);
  for (int i = 0; i < count; ++i) values[i] /= total;
}

void weigh_residuals_row(const WeighResidualsArgs& args, int row) {
  const int width = args.residuals.columns;
  for (int residual = 0; residual < args.residuals.count; ++residual) {
    const float* values = args.residuals.at(row, residual);
    const float norm = inverse_rms(dot(values, values, width), width, args.epsilon);
    args.weights[row][residual] = dot(values, args.probe, width) * norm;
  }
  softmax(args.weights[row], args.residuals.count);
}

// Half a round of Sinkhorn's balancing: makes each line of a square matrix sum to about one.
void balance(float* mix, int count, int line_stride, int cell_stride, float epsilon) {
  for (int line = 0; line < count; ++line) {
    float total = 0;
    for (int i = 0; i < count; ++i) total += mix[line * line_stride + i * cell_stride];
    for (int i = 0; i < count; ++i) mix[line * line_stride + i * cell_stride] /= total + epsilon;
  }
}

void hyper_gates_row(const HyperGatesArgs& args, int row) {
  const int count = args.residuals.count, width = args.residuals.columns;
  float squares = 0;
  for (int i = 0; i < count; ++i) squares += dot(args.residuals.at(row, i), args.residuals.at(row, i), width);
  const float norm = inverse_rms(squares, count * width, args.norm_epsilon);
  float* logits = args.logits[row];
  for (int i = 0; i < args.logits.columns; ++i) logits[i] = logits[i] * norm * args.scales[i] + args.biases[i];
  store(logits, sigmoid(load(logits, count)) + splat(args.epsilon), count);
  if (args.logits.columns == count) return;

  store(logits + count, sigmoid(load(logits + count, count)) * splat(2), count);
  float* mix = logits + 2 * count;
  for (int source = 0; source < count; ++source) softmax(mix + source * count, count);
  for (int i = 0; i < count * count; ++i) mix[i] += args.epsilon;
  for (int round = 0; round < args.rounds; ++round) {
    if (round > 0) balance(mix, count, count, 1, args.epsilon);
    balance(mix, count, 1, count, args.epsilon);
  }
}

void hyper_write_row(const HyperWriteArgs& args, int row) {
  const int count = args.residuals.count, width = args.residuals.columns;
  const float *writes = args.weights[row] + count, *mix = writes + count;
  for (int i = 0; i < width; i += kLanes) {
    Vec before[kMostResiduals];
    for (int from = 0; from < count; ++from) before[from] = load(args.residuals.at(row, from) + i, width - i);
    for (int to = 0; to < count; ++to) {
      Vec sum = load(args.hidden[row] + i, width - i) * splat(writes[to]);
      for (int from = 0; from < count; ++from) sum = fma(splat(mix[from * count + to]), before[from], sum);
      store(args.residuals.at(row, to) + i, sum, width - i);
    }
  }
}

}  // namespace

KernelPtr make_weigh_residuals(const WeighResidualsArgs& args) {
  return rowwise<weigh_residuals_row>(args, args.residuals.count * args.residuals.columns);
}

KernelPtr make_hyper_gates(const HyperGatesArgs& args) {
  return rowwise<hyper_gates_row>(args, args.residuals.count * args.residuals.columns);
}

KernelPtr make_hyper_write(const HyperWriteArgs& args) {
  return rowwise<hyper_write_row>(args, args.residuals.count * args.residuals.columns);
}

}  // namespace surefoot::SUREFOOT_ISA
