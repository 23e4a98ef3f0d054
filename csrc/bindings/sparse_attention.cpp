#include "bindings/operands.h"

namespace surefoot {
namespace {

CompressedKV compressed_kv(Operands& op, const Operand& compressed) {
  const Operand cache = compressed.attr("cache");
  CompressedKV view;
  view.ratio = cache.attr("tokens_per_entry").as_int();
  view.block_tokens = cache.attr("block_size").as_int();
  op.require(view.ratio > 0 && view.block_tokens > 0, "compressed", "must have a positive ratio and block size");
  const int each = ceil_div(view.block_tokens, view.ratio);
  const Tensor entries = op.tensor("keys", cache.attr("keys"));
  op.check_shape("keys", entries, {kAny, each, 1, kAny});
  op.require(!entries.empty(), "keys", "must not be empty");
  view.cache = {entries.data, op.float_dtype("keys", entries), entries.size(0), each, entries.size(3)};
  op.check_strides("keys", entries, {int64_t{each} * view.cache.stride(), view.cache.stride(), 0, 1});
  view.block_table = op.matrix<int32_t>("block_table", compressed.attr("block_table"));
  return view;
}

// `reach` is how many positions before the step an op may read.
RingBuffer ring_buffer(Operands& op, const Matrix<float>& rows, const Operand& recent, int reach) {
  const RingBuffer view = {rows, op.slices("recent", recent.attr("slots"), kAny, 1)};
  op.require(view.size() >= std::max(1, reach), "recent", "must hold every row that is read");
  return view;
}

}  // namespace

RotatePairsArgs bind_rotate_pairs(Operands& op) {
  const auto [heads, rope_table, backwards, step] = op.arguments<4>();
  RotatePairsArgs args;
  args.heads = op.slices("heads", heads);
  op.require(args.heads.columns % 2 == 0, "heads", "must have an even width");
  args.rope_table = op.matrix<float>("rope_table", rope_table, kAny, args.heads.columns);
  args.backwards = backwards.as_bool();
  args.positions = op.column<int32_t>("positions", step.attr("positions"), args.heads.rows);
  args.live = op.live_rows(step.attr("live_tokens"), args.heads.rows);
  return args;
}

CacheWindowArgs bind_cache_window(Operands& op) {
  const auto [rows, recent, step] = op.arguments<3>();
  CacheWindowArgs args;
  args.window = ring_buffer(op, op.activations("rows", rows), recent, 0);
  args.step = ragged_batch(op, step, args.window.rows.rows);
  args.live = op.live_rows(step.attr("live_tokens"), args.window.rows.rows);
  return args;
}

CompressKVArgs bind_compress_kv(Operands& op) {
  const auto [inputs, recent, pooling, compressed, step] = op.arguments<5>();
  CompressKVArgs args;
  args.compressed = compressed_kv(op, compressed);
  const int ratio = args.compressed.ratio, width = args.compressed.cache.width;
  args.bias = op.matrix<float>("bias", pooling.attr("bias"), ratio);
  op.require(args.bias.columns == width || args.bias.columns == 2 * width, "bias",
             "must be as wide as an entry, or twice");
  const Matrix<float> rows = op.matrix<float>("inputs", inputs, kAny, 2 * args.bias.columns);
  args.inputs = ring_buffer(op, rows, recent, args.bias.columns / width * ratio - 1);
  args.norm = op.vector("norm", pooling.attr("norm"), width);
  args.epsilon = pooling.attr("epsilon").as_float();
  args.rope_table = partial_rope_table(op, pooling.attr("rope_table"), width);
  args.step = ragged_batch(op, step, rows.rows);
  return args;
}

IndexerTopkArgs bind_indexer_topk(Operands& op) {
  const auto [queries, weights, compressed, step, topk_indices] = op.arguments<5>();
  IndexerTopkArgs args;
  args.compressed = compressed_kv(op, compressed);
  args.queries = op.slices("queries", queries, kAny, kAny, args.compressed.cache.width);
  args.weights = op.matrix<float>("weights", weights, args.queries.rows, args.queries.count);
  args.step = ragged_batch(op, step, args.queries.rows);
  args.topk_indices = op.matrix<int32_t>("topk_indices", topk_indices, args.queries.rows);
  return args;
}

SparseAttentionArgs bind_sparse_attention(Operands& op) {
  const auto [queries, window, compressed, topk_indices, sinks, scale, step, out] = op.arguments<8>();
  SparseAttentionArgs args;
  args.queries = op.slices("queries", queries);
  const int rows = args.queries.rows, heads = args.queries.count, width = args.queries.columns;
  args.window_size = window.attr("size").as_int();
  args.causal = window.attr("causal").as_bool();
  op.require(args.window_size > 0, "window", "must have a positive size");
  const Matrix<float> entries = op.matrix<float>("entries", window.attr("entries"), rows, width);
  args.window = ring_buffer(op, entries, window.attr("recent"), args.window_size - args.causal);
  if (!compressed.is_none()) {
    args.compressed = compressed_kv(op, compressed);
    op.require(args.compressed.cache.width == width, "compressed", "must be as wide as the queries");
  }
  if (!topk_indices.is_none()) args.topk_indices = op.matrix<int32_t>("topk_indices", topk_indices, rows);
  args.sinks = op.vector("sinks", sinks, heads);
  args.scale = scale.as_float();
  args.step = ragged_batch(op, step, rows);
  args.out = op.slices("out", out, rows, heads, width);
  return args;
}

}  // namespace surefoot
