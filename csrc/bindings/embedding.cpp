#include "bindings/operands.h"

namespace surefoot {

EmbedArgs bind_embed(Operands& op) {
  const auto [token_ids, table, out, live] = op.arguments<4>();
  EmbedArgs args;
  args.token_ids = op.column<int32_t>("token_ids", token_ids);
  args.table = packed_weight(op, "table", table);
  op.require(!args.table.is_block_scaled(), "table", "must not be FP8 or MXFP4");
  args.out = op.matrix<float>("out", out, args.token_ids.size, args.table.inputs);
  args.live = op.live_rows(live, args.out.rows);
  return args;
}

GatherArgs bind_gather(Operands& op) {
  const auto [source, indices, out, live] = op.arguments<4>();
  GatherArgs args;
  args.source = op.activations("source", source);
  args.indices = op.column<int32_t>("indices", indices);
  args.out = op.matrix<float>("out", out, args.indices.size, args.source.columns);
  args.live = op.live_rows(live, args.out.rows);
  return args;
}

StoreMmEmbeddingsArgs bind_store_mm_embeddings(Operands& op) {
  const auto [embeddings, slots, cache] = op.arguments<3>();
  StoreMmEmbeddingsArgs args;
  args.cache = latent_cache(op, cache);
  args.embeddings = op.matrix<float>("embeddings", embeddings, kAny, args.cache.width);
  args.slots = op.column<int32_t>("slots", slots, args.embeddings.rows);
  return args;
}

MergeMmEmbeddingsArgs bind_merge_mm_embeddings(Operands& op) {
  const auto [cache, step, mm_ends, placeholder, out, add] = op.arguments<6>(/*optional=*/1);
  MergeMmEmbeddingsArgs args;
  args.cache = latent_cache(op, cache);
  args.out = op.matrix<float>("out", out, kAny, args.cache.width);
  args.step = ragged_batch(op, step, args.out.rows);
  args.token_ids = op.column<int32_t>("token_ids", step.attr("token_ids"), args.out.rows);
  args.slots = op.column<int32_t>("slots", step.attr("slots"), args.out.rows);
  args.mm_ends = op.column<int32_t>("mm_ends", mm_ends);
  args.placeholder = placeholder.as_int();
  args.add = !add.is_none() && add.as_bool();
  return args;
}

}  // namespace surefoot
