// The ops of block drafters.
#include "bindings/tables.h"
#include "ops/blocks.h"

namespace surefoot {
namespace {

using nb::handle;
constexpr int kAny = Operands::kAny;

Graph draft_block_conv(const KernelSet& kernels, handle input, handle dynamic, handle base, int draft_block, handle out,
                       handle live) {
  Operands op("block_conv");
  DraftBlockConvArgs args;
  args.input = op.activations("input", input);
  const int rows = args.input.rows, width = args.input.columns;
  args.dynamic = op.matrix<float>("dynamic", dynamic, rows);
  args.base = op.matrix<float>("base", base, kAny, width);
  const int taps = args.base.rows, groups = taps > 0 ? args.dynamic.columns / taps : 0;
  op.require(groups > 0 && groups * taps == args.dynamic.columns && width % groups == 0, "dynamic",
             "must have a column for each tap and each of some equal groups");
  op.require(draft_block > 0, "block_rows", "must be positive");
  args.draft_block = draft_block;
  args.out = op.matrix<float>("out", out, rows, width);
  op.require(args.out.data != args.input.data, "out", "must not be the input");
  args.live = op.live_rows(live, rows);
  return op.finish(kernels.draft_block_conv(args));
}

Graph soft_cap(const KernelSet& kernels, handle logits, float multiplier, float cap, handle live) {
  Operands op("soft_cap");
  const Matrix<float> view = op.activations("logits", logits);
  return op.finish(kernels.soft_cap({view, multiplier, cap, op.live_rows(live, view.rows)}));
}

Graph scatter_logits(const KernelSet& kernels, handle logits, handle token_ids, handle out, handle live) {
  Operands op("spread");
  ScatterLogitsArgs args;
  args.out = op.activations("out", out);
  args.token_ids = op.column<int32_t>("token_ids", token_ids);
  args.logits = op.matrix<float>("logits", logits, args.out.rows, args.token_ids.size);
  args.live = op.live_rows(live, args.out.rows);
  return op.finish(kernels.scatter_logits(args));
}

Graph select_candidates(const KernelSet& kernels, handle logits, handle projected, handle previous, handle predecessors,
                        handle successors, int top_k, handle live) {
  Operands op("select");
  SelectCandidatesArgs args;
  args.predecessors = op.weight(predecessors);
  args.successors = op.weight(successors);
  op.require(args.predecessors.dtype == args.successors.dtype && args.predecessors.inputs == args.successors.inputs,
             "the codebooks", "must have one dtype and one rank");
  op.require(!args.predecessors.bits && !args.successors.bits, "the codebooks", "must not be quantized");
  args.logits = op.matrix<float>("logits", logits, kAny, args.successors.outputs);
  args.projected = op.matrix<float>("projected", projected, args.logits.rows, args.successors.inputs);
  args.previous = op.column<int32_t>("previous", previous, args.logits.rows);
  op.require(0 < top_k && top_k <= args.logits.columns, "top_k", "must be from 1 to the vocabulary's size");
  args.top_k = top_k;
  args.live = op.live_rows(live, args.logits.rows);
  return op.finish(kernels.select_candidates(args));
}

DraftCursors draft_cursors(Operands& op, handle cursors, int size) {
  const Fields fields{op, cursors};
  DraftCursors views;
  fields.read(views.request_rows, "request_rows", size);
  fields.read(views.positions, "positions", size);
  fields.read(views.previous, "previous", size);
  return views;
}

Graph prepare_draft_blocks(const KernelSet&, handle requests, handle step, handle blocks, int block_size,
                           int mask_token, int slab_blocks) {
  Operands op("prepare_blocks");
  PrepareDraftBlocksArgs args;
  args.requests = request_table(op, requests);
  args.step = input_batch(op, step, args.requests);
  const int entries = args.step.request_rows.size;
  const Fields fields{op, blocks};
  args.cursors = draft_cursors(op, blocks.attr("cursors"), entries);
  fields.read(args.draft_rows, "draft_rows", kAny);
  fields.read(args.live_blocks, "live_blocks", kAny);
  fields.read(args.live_drafts, "live_drafts", args.live_blocks.size);
  op.require(entries > 0 && block_size > 0 && slab_blocks > 0, "the sizes", "must be positive");
  args.draft_block = args.step.token_ids.size / entries;
  args.num_drafts = args.draft_rows.size / entries;
  op.require(0 < args.num_drafts && args.num_drafts <= args.draft_block, "step", "must have a token for each draft");
  args.block_size = block_size;
  args.mask_token = mask_token;
  args.slab_blocks = slab_blocks;
  return op.finish(make_prepare_draft_blocks(args));
}

Graph extend_drafts(const KernelSet&, handle requests, handle cursors, handle sampled, handle confidence_logits,
                    handle live) {
  Operands op("extend_drafts");
  ExtendDraftsArgs args;
  args.requests = request_table(op, requests);
  args.sampled = op.column<int32_t>("sampled", sampled);
  args.cursors = draft_cursors(op, cursors, args.sampled.size);
  if (!confidence_logits.is_none()) {
    args.confidence_logits = op.column<float>("confidence_logits", confidence_logits, args.sampled.size);
  }
  args.live = op.live_rows(live, args.sampled.size);
  return op.finish(make_extend_drafts(args));
}

Graph share_drafts(const KernelSet&, handle requests, handle request_rows, handle budget) {
  Operands op("share_drafts");
  return op.finish(make_share_drafts({request_table(op, requests), op.column<int32_t>("request_rows", request_rows),
                                      op.column<int32_t>("budget", budget, 1).data}));
}

}  // namespace

void bind_block_ops(nb::class_<KernelSet>& kernels) {
  kernels.def("block_conv", draft_block_conv)
      .def("soft_cap", soft_cap)
      .def("spread", scatter_logits)
      .def("select", select_candidates)
      .def("prepare_blocks", prepare_draft_blocks)
      .def("extend_drafts", extend_drafts, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg())
      .def("share_drafts", share_drafts);
}

}  // namespace surefoot
