#include "bindings/operands.h"

namespace surefoot {
namespace {

LoraWeights lora_weights(Operands& op, const char* name, const Operand& operand, int matrices, int lines, int width) {
  const Tensor tensor = op.tensor(name, operand);
  op.check_shape(name, tensor, {matrices, lines, width});
  op.check_strides(name, tensor, {int64_t{tensor.size(1)} * tensor.size(2), tensor.size(2), 1});
  return {tensor.data, op.float_dtype(name, tensor), tensor.size(0), tensor.size(1), tensor.size(2)};
}

}  // namespace

TokenRequestsArgs bind_token_requests(Operands& op) {
  const auto [step, out] = op.arguments<2>();
  const auto requests = op.column<int32_t>("out", out);
  return {ragged_batch(op, step, requests.size), requests};
}

LoraArgs bind_lora(Operands& op) {
  const auto [input, stack, rows, chosen, out, live] = op.arguments<6>();
  LoraArgs args;
  args.out = op.slices("out", out);
  args.lora_ranks = op.matrix<int32_t>("lora_ranks", stack.attr("lora_ranks"));
  const int matrices = args.lora_ranks.rows * args.lora_ranks.columns;
  if (!input.is_none()) args.input = op.slices("inputs", input, args.out.rows, args.out.count);
  const int inputs = input.is_none() ? kAny : round_up(args.input.columns, kLanes);
  args.lora_a = lora_weights(op, "lora_a", stack.attr("lora_a"), matrices, kAny, inputs);
  args.lora_b =
      lora_weights(op, "lora_b", stack.attr("lora_b"), matrices, args.lora_a.lines, round_up(args.out.columns, kLanes));
  op.require(args.lora_b.dtype == args.lora_a.dtype, "lora_b", "must have the dtype of lora_a");
  args.requests = op.column<int32_t>("requests", rows.attr("requests"), args.out.rows);
  args.slots = op.column<int32_t>("slots", rows.attr("slots"));
  if (!chosen.is_none()) args.chosen = op.matrix<int32_t>("chosen", chosen, args.out.rows, args.out.count);
  args.live = op.live_rows(live, args.out.rows);
  return args;
}

}  // namespace surefoot
