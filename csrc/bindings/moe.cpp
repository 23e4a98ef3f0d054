#include "bindings/operands.h"

namespace surefoot {

MoeTopkArgs bind_moe_topk(Operands& op) {
  const auto [logits, bias, routing, chosen, weights, live, expert_scales] = op.arguments<7>(/*optional=*/1);
  MoeTopkArgs args;
  args.logits = op.activations("logits", logits);
  args.always = routing.attr("always").as_int();
  args.preset = routing.attr("preset").as_bool();
  const int experts = args.logits.columns - args.always;
  op.require(args.always >= 0 && experts > 0, "routing", "must leave experts to choose from");
  args.bias = bias.is_none() ? nullptr : op.vector("bias", bias, experts);
  if (!expert_scales.is_none()) args.expert_scales = op.vector("expert_scales", expert_scales, args.logits.columns);
  args.scoring_func = op.choice("scoring_func", routing.attr("scoring_func"), ScoringFunc::kSqrtSoftplus);
  args.groups = routing.attr("groups").as_int();
  args.kept_groups = routing.attr("kept_groups").as_int();
  args.group_best = routing.attr("group_best").as_int();
  args.renormalize = routing.attr("renormalize").as_bool();
  args.scale = routing.attr("scale").as_float();
  args.chosen = op.matrix<int32_t>("chosen", chosen, args.logits.rows);
  args.weights = op.matrix<float>("weights", weights, args.logits.rows, args.chosen.columns);
  op.require(args.groups > 0 && experts % args.groups == 0 && args.kept_groups <= args.groups &&
                 args.chosen.columns >= args.always &&
                 args.chosen.columns - args.always <= experts / args.groups * args.kept_groups,
             "routing", "must keep enough equal groups to choose from");
  op.require(1 <= args.group_best && args.group_best <= std::min(2, experts / args.groups), "group_best",
             "must be 1, or 2 if a group has two experts");
  args.live = op.live_rows(live, args.logits.rows);
  return args;
}

MoeSumArgs bind_moe_sum(Operands& op) {
  const auto [parts, weights, shared, out, live] = op.arguments<5>();
  MoeSumArgs args;
  args.out = op.activations("out", out);
  args.parts = op.slices("parts", parts, args.out.rows, kAny, args.out.columns);
  args.weights = op.matrix<float>("weights", weights, args.out.rows, args.parts.count);
  if (!shared.is_none()) args.shared = op.matrix<float>("shared", shared, args.out.rows, args.out.columns);
  args.live = op.live_rows(live, args.out.rows);
  return args;
}

}  // namespace surefoot
