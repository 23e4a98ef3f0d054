#include <limits>

#include "bindings/operands.h"

namespace surefoot {

ActAndMulArgs bind_act_and_mul(Operands& op) {
  const auto [gate_up, activation, out, live, parts] = op.arguments<5>(/*optional=*/1);
  ActAndMulArgs args;
  args.out = op.activations("out", out);
  args.gate_up = op.matrix<float>("gate_up", gate_up, args.out.rows, 2 * args.out.columns);
  if (!parts.is_none()) args.parts = parts.as_int();
  op.require(args.parts > 0 && args.out.columns % args.parts == 0, "parts", "must divide the width of out");
  const auto bound = [](const Operand& given) {
    return given.is_none() ? std::numeric_limits<float>::infinity() : given.as_float();
  };
  args.activation = {op.choice("function", activation.attr("function"), ActFn::kSwigluOai),
                     bound(activation.attr("gate_bound")), bound(activation.attr("up_bound")),
                     activation.attr("alpha").as_float()};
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
  const auto [values, live, tanh] = op.arguments<3>(/*optional=*/1);
  const Matrix<float> rows = op.activations("values", values);
  return {rows, op.live_rows(live, rows.rows), !tanh.is_none() && tanh.as_bool()};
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
