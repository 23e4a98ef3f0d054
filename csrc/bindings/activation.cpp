
#include "bindings/operands.h"

namespace surefoot {

SiluAndMulArgs bind_silu_and_mul(Operands& op) {
  const auto [gate_up, bounds, out, live] = op.arguments<4>();
  SiluAndMulArgs args;
  args.out = op.activations("out", out);
  args.gate_up = op.matrix<float>("gate_up", gate_up, args.out.rows, 2 * args.out.columns);
  if (!bounds.is_none()) {
    args.bounds = {bounds.attr("soft").as_bool() ? Bounds::kSoft : Bounds::kClamp, bounds.attr("gate").as_float(),
                   bounds.attr("up").as_float()};
  }
  args.live = op.live_rows(live, args.out.rows);
  return args;
}

GateArgs bind_gate(Operands& op) {
  const auto [values, gates, silu, live] = op.arguments<4>();
  GateArgs args;
  args.values = op.activations("values", values);
  args.gates = op.matrix<float>("gates", gates, args.values.rows);
  op.require(args.gates.columns == 1 || args.gates.columns == args.values.columns, "gates",
             "must have one column, or one for each value");
  args.silu = silu.as_bool();
  args.live = op.live_rows(live, args.values.rows);
  return args;
}

GeluArgs bind_gelu(Operands& op) {
  const auto [values, live] = op.arguments<2>();
  const Matrix<float> rows = op.activations("values", values);
  return {rows, op.live_rows(live, rows.rows)};
}

SoftCapArgs bind_soft_cap(Operands& op) {
  const auto [logits, multiplier, cap, live] = op.arguments<4>();
  const Matrix<float> view = op.activations("logits", logits);
  return {view, multiplier.as_float(), cap.as_float(), op.live_rows(live, view.rows)};
}

AddArgs bind_add(Operands& op) {
  const auto [first, second, scale, out, live] = op.arguments<5>();
  AddArgs args;
  args.out = op.activations("out", out);
  if (!first.is_none()) args.first = op.matrix<float>("first", first, args.out.rows, args.out.columns);
  args.second = op.matrix<float>("second", second, args.out.rows, args.out.columns);
  args.scale = scale.as_float();
  args.live = op.live_rows(live, args.out.rows);
  return args;
}

}  // namespace surefoot
