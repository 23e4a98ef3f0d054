#include "bindings/operands.h"

namespace surefoot {
namespace {

StateMarks state_marks(Operands& op, const Operand& marks) {
  const auto held = op.column<int32_t>("held", marks.attr("held"));
  return {held, op.column<int32_t>("settled", marks.attr("settled"), held.size)};
}

}  // namespace

MarkStateArgs bind_mark_state(Operands& op) {
  const auto [requests, step, marks, lag] = op.arguments<4>();
  MarkStateArgs args;
  args.step = ragged_batch(op, step, kAny);
  args.marks = state_marks(op, marks);
  args.num_tokens = op.column<int32_t>("num_tokens", requests.attr("num_tokens"), args.marks.held.size);
  args.lag = lag.as_int();
  return args;
}

CausalConv1dArgs bind_causal_conv1d(Operands& op) {
  const auto [inputs, weight, silu, state, step, out] = op.arguments<6>();
  CausalConv1dArgs args;
  const Matrix<float> rows = op.activations("inputs", inputs);
  args.weight = op.matrix<float>("weight", weight, kAny, rows.columns);
  args.silu = silu.as_bool();
  args.inputs = {rows, op.slices("state", state.attr("slots"), kAny, 1)};
  op.require(args.weight.rows > 1 && args.inputs.size() >= args.weight.rows - 1, "state",
             "must hold the inputs that the convolution reads");
  args.step = ragged_batch(op, step, rows.rows);
  args.out = op.matrix<float>("out", out, rows.rows, rows.columns);
  op.require(args.out.data != rows.data, "out", "must not be the input");
  return args;
}

GatedDeltaRuleArgs bind_gated_delta_rule(Operands& op) {
  const auto [qkv, gates, key_dim, state, step, out] = op.arguments<6>();
  GatedDeltaRuleArgs args;
  args.qkv = op.activations("qkv", qkv);
  const int rows = args.qkv.rows;
  args.beta_logits = op.matrix<float>("beta_logits", gates.attr("beta_logits"), rows);
  args.decay_logits = op.matrix<float>("decay_logits", gates.attr("decay_logits"), rows);
  args.out = op.matrix<float>("out", out, rows);
  args.key_dim = key_dim.as_int();
  const int heads = args.heads(), keys = args.qkv.columns - args.out.columns;
  op.require(heads > 0 && args.out.columns > 0 && args.out.columns % heads == 0, "out", "must hold whole heads");
  op.require(key_dim.as_int() > 0 && keys > 0 && keys % (2 * key_dim.as_int()) == 0 && heads % args.key_heads() == 0,
             "qkv", "must hold whole heads of queries and keys, each for as many heads of values");
  op.require(args.decay_logits.columns == heads || args.decay_logits.columns == heads * key_dim.as_int(),
             "decay_logits", "must have a column for each head or for each channel of its key");
  args.decay_rates = op.vector("decay_rates", gates.attr("decay_rates"), heads);
  args.decay_bias = op.vector("decay_bias", gates.attr("decay_bias"), args.decay_logits.columns);
  if (!gates.attr("decay_bound").is_none()) args.decay_bound = gates.attr("decay_bound").as_float();
  args.state = op.slices("state", state.attr("slots"), kAny, heads);
  args.marks = state_marks(op, state.attr("marks"));
  op.require(args.state.columns >= key_dim.as_int() * args.value_dim() && args.state.rows >= args.marks.held.size,
             "state", "must hold a matrix for each head of each request");
  args.step = ragged_batch(op, step, rows);
  return args;
}

}  // namespace surefoot
