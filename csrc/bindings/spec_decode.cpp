#include "bindings/operands.h"

namespace surefoot {
namespace {

DraftCursors draft_cursors(Operands& op, const Operand& cursors, int size) {
  const Fields fields{op, cursors};
  DraftCursors views;
  fields.read(views.request_rows, "request_rows", size);
  fields.read(views.positions, "positions", size);
  fields.read(views.previous, "previous", size);
  return views;
}

}  // namespace

AppendDraftArgs bind_append_draft(Operands& op) {
  const auto [requests, step, sampled] = op.arguments<3>();
  const RequestTable table = request_table(op, requests);
  return {table, input_batch(op, step, table), op.column<int32_t>("sampled", sampled)};
}

PrepareChainArgs bind_prepare_chain(Operands& op) {
  const auto [requests, step, target, links, block_size, slab_rows] = op.arguments<6>();
  PrepareChainArgs args;
  args.requests = request_table(op, requests);
  args.step = input_batch(op, step, args.requests);
  if (!target.is_none()) {
    args.target = input_batch(op, target, args.requests);
    op.require(args.target->request_rows.size >= args.step.request_rows.size, "target", "must have the step's entries");
  }
  const Fields fields{op, links};
  fields.read(args.next_positions, "next_positions", args.requests.tokens.rows);
  fields.read(args.state_rows, "state_rows", args.requests.tokens.rows);
  fields.read(args.sources, "sources", args.step.token_ids.size);
  args.block_size = block_size.as_int();
  args.slab_rows = slab_rows.as_int();
  op.require(args.block_size > 0 && args.slab_rows > 0, "block_size and slab_rows", "must be positive");
  return args;
}

DraftBlockConvArgs bind_draft_block_conv(Operands& op) {
  const auto [input, dynamic, base, draft_block, out, live] = op.arguments<6>();
  DraftBlockConvArgs args;
  args.input = op.activations("inputs", input);
  const int rows = args.input.rows, width = args.input.columns;
  args.dynamic = op.matrix<float>("dynamic", dynamic, rows);
  args.base = op.matrix<float>("base", base, kAny, width);
  const int kernel_size = args.base.rows, groups = kernel_size > 0 ? args.dynamic.columns / kernel_size : 0;
  op.require(groups > 0 && groups * kernel_size == args.dynamic.columns && width % groups == 0, "dynamic",
             "must have a column for each row of base and each of some equal groups");
  args.draft_block = draft_block.as_int();
  op.require(args.draft_block > 0, "draft_block", "must be positive");
  args.out = op.matrix<float>("out", out, rows, width);
  op.require(args.out.data != args.input.data, "out", "must not be the input");
  args.live = op.live_rows(live, rows);
  return args;
}

ScatterColumnsArgs bind_scatter_columns(Operands& op) {
  const auto [inputs, places, out, live] = op.arguments<4>();
  ScatterColumnsArgs args;
  args.out = op.activations("out", out);
  args.places = op.column<int32_t>("places", places);
  args.inputs = op.matrix<float>("inputs", inputs, args.out.rows, args.places.size);
  args.live = op.live_rows(live, args.out.rows);
  return args;
}

SelectCandidatesArgs bind_select_candidates(Operands& op) {
  const auto [logits, projected, previous, predecessors, successors, top_k, live] = op.arguments<7>();
  SelectCandidatesArgs args;
  args.predecessors = packed_weight(op, "predecessors", predecessors);
  args.successors = packed_weight(op, "successors", successors);
  op.require(args.predecessors.format == args.successors.format && args.predecessors.inputs == args.successors.inputs,
             "the codebooks", "must have one dtype and one rank");
  op.require(!args.successors.is_quantized(), "the codebooks", "must not be quantized");
  args.logits = op.matrix<float>("logits", logits, kAny, args.successors.outputs);
  args.projected = op.matrix<float>("projected", projected, args.logits.rows, args.successors.inputs);
  args.previous = op.column<int32_t>("previous", previous, args.logits.rows);
  args.top_k = top_k.as_int();
  op.require(0 < args.top_k && args.top_k <= args.logits.columns, "top_k", "must be from 1 to the vocabulary's size");
  args.live = op.live_rows(live, args.logits.rows);
  return args;
}

PrepareDraftBlocksArgs bind_prepare_draft_blocks(Operands& op) {
  const auto [requests, step, blocks, block_size, mask_token, slab_blocks] = op.arguments<6>();
  PrepareDraftBlocksArgs args;
  args.requests = request_table(op, requests);
  args.step = input_batch(op, step, args.requests);
  const int entries = args.step.request_rows.size;
  const Fields fields{op, blocks};
  args.cursors = draft_cursors(op, blocks.attr("cursors"), entries);
  fields.read(args.draft_rows, "draft_rows", kAny);
  fields.read(args.live_blocks, "live_blocks", kAny);
  fields.read(args.live_drafts, "live_drafts", args.live_blocks.size);
  args.block_size = block_size.as_int();
  args.mask_token = mask_token.as_int();
  args.slab_blocks = slab_blocks.as_int();
  op.require(entries > 0 && args.block_size > 0 && args.slab_blocks > 0, "the sizes", "must be positive");
  args.draft_block = args.step.token_ids.size / entries;
  args.num_drafts = args.draft_rows.size / entries;
  op.require(0 < args.num_drafts && args.num_drafts <= args.draft_block, "step", "must have a token for each draft");
  return args;
}

ExtendDraftsArgs bind_extend_drafts(Operands& op) {
  const auto [requests, cursors, sampled, confidence_logits, live] = op.arguments<5>();
  ExtendDraftsArgs args;
  args.requests = request_table(op, requests);
  args.sampled = op.column<int32_t>("sampled", sampled);
  args.cursors = draft_cursors(op, cursors, args.sampled.size);
  if (!confidence_logits.is_none()) {
    args.confidence_logits = op.column<float>("confidence_logits", confidence_logits, args.sampled.size);
  }
  args.live = op.live_rows(live, args.sampled.size);
  return args;
}

ShareDraftsArgs bind_share_drafts(Operands& op) {
  const auto [requests, request_rows, budget] = op.arguments<3>();
  return {request_table(op, requests), op.column<int32_t>("request_rows", request_rows),
          op.column<int32_t>("budget", budget, 1).data};
}

}  // namespace surefoot
