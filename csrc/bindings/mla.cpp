#include "bindings/operands.h"

namespace surefoot {
namespace {

LatentCache entries_of(Operands& op, const Operand& cache, bool takes_fp8) {
  const Tensor entries = op.tensor("keys", cache.attr("keys"));
  op.check_shape("keys", entries, {kAny, kAny, 1, kAny});
  op.require(!entries.empty() && entries.size(1) % kLanes == 0, "keys", "must have blocks of a multiple of 16 tokens");
  const Dtype dtype = takes_fp8 && entries.dtype == Dtype::kUInt8 ? entries.dtype : op.float_dtype("keys", entries);
  LatentCache view = {entries.data, dtype, entries.size(0), entries.size(1), entries.size(3)};
  op.check_strides("keys", entries, {int64_t{view.block_size} * view.stride(), view.stride(), 0, 1});
  if (dtype == Dtype::kUInt8) {
    view.scales = fp8_scales(op, cache, {view.blocks, view.block_size, 1, 1}, {view.block_size, 1});
  }
  return view;
}

}  // namespace

LatentCache latent_cache(Operands& op, const Operand& cache) { return entries_of(op, cache, /*takes_fp8=*/false); }

MlaRopeCacheArgs bind_mla_rope_cache(Operands& op) {
  const auto [queries, entries, rope_table, pairs, cache, step] = op.arguments<6>();
  MlaRopeCacheArgs args = {};
  args.cache = entries_of(op, cache, /*takes_fp8=*/true);
  args.entries = op.matrix<float>("entries", entries, kAny, args.cache.width);
  args.queries = op.slices("queries", queries, args.entries.rows);
  op.require(args.queries.columns % 2 == 0 && args.queries.columns < args.cache.width, "queries",
             "must have an even width, less than the cache's");
  if (!rope_table.is_none()) args.rope_table = op.matrix<float>("rope_table", rope_table, kAny, args.queries.columns);
  args.pairs = pairs.as_bool();
  args.positions = op.column<int32_t>("positions", step.attr("positions"), args.entries.rows);
  args.slots = op.column<int32_t>("slots", step.attr("slots"), args.entries.rows);
  args.live = op.live_rows(step.attr("live_tokens"), args.entries.rows);
  return args;
}

MlaAttentionArgs bind_mla_attention(Operands& op) {
  const auto [absorbed, rotated, cache, step, block_table, scale, out] = op.arguments<7>();
  MlaAttentionArgs args;
  args.cache = entries_of(op, cache, /*takes_fp8=*/true);
  args.absorbed = op.slices("absorbed", absorbed);
  const int rows = args.absorbed.rows, heads = args.absorbed.count, rank = args.absorbed.columns;
  op.require(rank < args.cache.width, "absorbed", "must be narrower than the cache");
  args.rotated = op.slices("rotated", rotated, rows, heads, args.cache.width - rank);
  args.step = ragged_batch(op, step, rows);
  args.block_table = op.matrix<int32_t>("block_table", block_table);
  args.scale = scale.as_float();
  args.out = op.slices("out", out, rows, heads, rank);
  return args;
}

}  // namespace surefoot
