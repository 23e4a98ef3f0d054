#include "bindings/operands.h"

namespace surefoot {
namespace {

FusedAddNormArgs norm_args(Operands& op, const Operand& hidden, const Operand& residual, const Operand& weight,
                           const Operand& epsilon, const Operand& out, const Operand& live) {
  FusedAddNormArgs args;
  args.residual = op.activations("residual", residual);
  const int rows = args.residual.rows, width = args.residual.columns;
  if (!hidden.is_none()) args.hidden = op.matrix<float>("hidden", hidden, rows, width);
  args.weight = op.vector("weight", weight, width);
  args.epsilon = epsilon.as_float();
  args.out = op.matrix<float>("out", out, rows, width);
  args.live = op.live_rows(live, args.out.rows);
  return args;
}

}  // namespace

FusedAddNormArgs bind_fused_add_rms_norm(Operands& op) {
  const auto [hidden, residual, weight, epsilon, out, live] = op.arguments<6>();
  return norm_args(op, hidden, residual, weight, epsilon, out, live);
}

FusedAddNormArgs bind_fused_add_layer_norm(Operands& op) {
  const auto [hidden, residual, weight, bias, epsilon, out, live] = op.arguments<7>();
  FusedAddNormArgs args = norm_args(op, hidden, residual, weight, epsilon, out, live);
  args.bias = op.vector("bias", bias, args.out.columns);
  return args;
}

HeadRmsNormArgs bind_head_rms_norm(Operands& op) {
  const auto [heads, weight, epsilon, live] = op.arguments<4>();
  HeadRmsNormArgs args;
  args.heads = op.activations("heads", heads);
  args.head_dim = op.column<float>("weight", weight).size;
  op.require(args.head_dim > 0 && args.heads.columns % args.head_dim == 0, "heads", "must hold whole heads");
  args.weight = op.vector("weight", weight, args.head_dim);
  args.epsilon = epsilon.as_float();
  args.live = op.live_rows(live, args.heads.rows);
  return args;
}

}  // namespace surefoot
