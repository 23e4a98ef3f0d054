// The ops of a mixture of experts.
#include "bindings/operands.h"

namespace surefoot {
namespace {

using nb::handle;

Graph moe_topk(const KernelSet& kernels, handle logits, handle bias, handle routing, handle chosen, handle weights,
               handle live) {
  Operands op("route");
  MoeTopkArgs args;
  args.logits = op.activations("logits", logits);
  args.always = nb::cast<int>(routing.attr("always"));
  args.preset = nb::cast<bool>(routing.attr("preset"));
  const int experts = args.logits.columns - args.always;
  op.require(args.always >= 0 && experts > 0, "routing", "must leave experts to choose from");
  args.bias = bias.is_none() ? nullptr : op.vector("bias", bias, experts);
  args.score = static_cast<ScoringFunc>(nb::cast<int>(routing.attr("score")));
  args.groups = nb::cast<int>(routing.attr("groups"));
  args.kept_groups = nb::cast<int>(routing.attr("kept_groups"));
  args.group_best = nb::cast<int>(routing.attr("group_best"));
  args.renormalize = nb::cast<bool>(routing.attr("renormalize"));
  args.scale = nb::cast<float>(routing.attr("scale"));
  args.chosen = op.matrix<int32_t>("chosen", chosen, args.logits.rows);
  args.weights = op.matrix<float>("weights", weights, args.logits.rows, args.chosen.columns);
  op.require(args.groups > 0 && experts % args.groups == 0 && args.kept_groups <= args.groups &&
                 args.chosen.columns >= args.always &&
                 args.chosen.columns - args.always <= experts / args.groups * args.kept_groups,
             "routing", "must keep enough equal groups to choose from");
  args.live = op.live_rows(live, args.logits.rows);
  return op.finish(kernels.moe_topk(args));
}

Graph moe_sum(const KernelSet& kernels, handle parts, handle weights, handle shared, handle out, handle live) {
  Operands op("mix");
  MoeSumArgs args;
  args.out = op.activations("out", out);
  args.parts = op.slices("parts", parts, args.out.rows, Operands::kAny, args.out.columns);
  args.weights = op.matrix<float>("weights", weights, args.out.rows, args.parts.count);
  if (!shared.is_none()) args.shared = op.matrix<float>("shared", shared, args.out.rows, args.out.columns);
  args.live = op.live_rows(live, args.out.rows);
  return op.finish(kernels.moe_sum(args));
}

}  // namespace

void bind_expert_ops(nb::class_<KernelSet>& kernels) {
  kernels.def("route", moe_topk, nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg())
      .def("mix", moe_sum, nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg());
}

}  // namespace surefoot
