#include "bindings/operands.h"

namespace surefoot {
namespace {

Slices<float> hyper_residuals(Operands& op, const Operand& tensor) {
  const Slices<float> residuals = op.slices("residuals", tensor);
  op.require(residuals.count <= kMostResiduals, "residuals", "must be at most 8");
  return residuals;
}

}  // namespace

WeighResidualsArgs bind_weigh_residuals(Operands& op) {
  const auto [residuals, probe, epsilon, weights, live] = op.arguments<5>();
  WeighResidualsArgs args;
  args.residuals = op.slices("residuals", residuals);
  args.probe = op.vector("probe", probe, args.residuals.columns);
  args.epsilon = epsilon.as_float();
  args.weights = op.matrix<float>("weights", weights, args.residuals.rows, args.residuals.count);
  args.live = op.live_rows(live, args.residuals.rows);
  return args;
}

HyperGatesArgs bind_hyper_gates(Operands& op) {
  const auto [residuals, gates, logits, live] = op.arguments<4>();
  HyperGatesArgs args;
  args.residuals = hyper_residuals(op, residuals);
  args.logits = op.matrix<float>("logits", logits, args.residuals.rows);
  const int count = args.residuals.count, width = args.logits.columns;
  op.require(width == count || width == count * (2 + count), "logits", "must have the reads alone, or all the weights");
  args.scales = op.vector("scales", gates.attr("scales"), width);
  args.biases = op.vector("biases", gates.attr("biases"), width);
  args.norm_epsilon = gates.attr("norm_epsilon").as_float();
  args.epsilon = gates.attr("epsilon").as_float();
  args.rounds = gates.attr("rounds").as_int();
  args.live = op.live_rows(live, args.residuals.rows);
  return args;
}

HyperWriteArgs bind_hyper_write(Operands& op) {
  const auto [hidden, weights, residuals, live] = op.arguments<4>();
  HyperWriteArgs args;
  args.residuals = hyper_residuals(op, residuals);
  const int rows = args.residuals.rows, count = args.residuals.count;
  args.hidden = op.matrix<float>("hidden", hidden, rows, args.residuals.columns);
  args.weights = op.matrix<float>("weights", weights, rows, count * (2 + count));
  args.live = op.live_rows(live, rows);
  return args;
}

}  // namespace surefoot
