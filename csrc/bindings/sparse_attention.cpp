// The ops of attention over a window and summaries.
#include "bindings/operands.h"

namespace surefoot {

CompressedKV Operands::compressed(nb::handle compressed) {
  const nb::object cache = compressed.attr("cache");
  CompressedKV view;
  view.ratio = nb::cast<int>(cache.attr("ratio"));
  view.block_tokens = nb::cast<int>(cache.attr("block_size"));
  require(view.ratio > 0 && view.block_tokens > 0, "summaries", "must have a positive ratio and block size");
  const int each = ceil_div(view.block_tokens, view.ratio);
  const Array entries = take("keys", cache.attr("keys"));
  check_shape("keys", entries, {kAny, each, 1, kAny});
  require(entries.size() > 0, "keys", "must not be empty");
  view.cache = {entries.data(), float_dtype("keys", entries), static_cast<int>(entries.shape(0)), each,
                static_cast<int>(entries.shape(3))};
  check_strides("keys", entries, {int64_t{each} * view.cache.stride(), view.cache.stride(), 0, 1});
  view.block_table = matrix<int32_t>("block_table", compressed.attr("block_table"));
  return view;
}

namespace {

using nb::handle;
constexpr int kAny = Operands::kAny;

// `reach` is how many positions before the step an op may read.
RingBuffer history(Operands& op, const Matrix<float>& rows, handle recent, int reach) {
  const RingBuffer view = {rows, op.slices("recent", recent.attr("slots"), kAny, 1)};
  op.require(view.ring() >= std::max(1, reach), "recent", "must hold every row that is read");
  return view;
}

Graph rotate_pairs(const KernelSet& kernels, handle heads, handle rope_table, bool backwards, handle step) {
  Operands op("rotate_pairs");
  RotatePairsArgs args;
  args.heads = op.slices("heads", heads);
  op.require(args.heads.columns % 2 == 0, "heads", "must have an even width");
  args.rope_table = op.matrix<float>("rope_table", rope_table, kAny, args.heads.columns);
  args.backwards = backwards;
  args.positions = op.column<int32_t>("positions", step.attr("positions"), args.heads.rows);
  args.live = op.live_rows(step.attr("live_tokens"), args.heads.rows);
  return op.finish(kernels.rotate_pairs(args));
}

Graph cache_window(const KernelSet& kernels, handle rows, handle recent, handle step) {
  Operands op("remember");
  CacheWindowArgs args;
  args.history = history(op, op.activations("rows", rows), recent, 0);
  args.step = op.ragged_batch(step, args.history.rows.rows);
  args.live = op.live_rows(step.attr("live_tokens"), args.history.rows.rows);
  return op.finish(kernels.cache_window(args));
}

Graph compress_kv(const KernelSet& kernels, handle inputs, handle recent, handle pooling, handle compressed,
                  handle step) {
  Operands op("summarize");
  CompressKVArgs args;
  args.compressed = op.compressed(compressed);
  const int ratio = args.compressed.ratio, width = args.compressed.cache.width;
  args.bias = op.matrix<float>("bias", pooling.attr("bias"), ratio);
  op.require(args.bias.columns == width || args.bias.columns == 2 * width, "bias",
             "must be as wide as a summary, or twice");
  const Matrix<float> rows = op.matrix<float>("inputs", inputs, kAny, 2 * args.bias.columns);
  args.inputs = history(op, rows, recent, args.bias.columns / width * ratio - 1);
  args.norm = op.vector("norm", pooling.attr("norm"), width);
  args.epsilon = nb::cast<float>(pooling.attr("epsilon"));
  args.rope_table = op.matrix<float>("rope_table", pooling.attr("rope_table"));
  op.require(args.rope_table.columns % 2 == 0 && args.rope_table.columns <= width, "rope_table",
             "must have an even width, at most that of a summary");
  args.step = op.ragged_batch(step, rows.rows);
  return op.finish(kernels.compress_kv(args));
}

Graph indexer_topk(const KernelSet& kernels, handle queries, handle weights, handle compressed, handle step,
                   handle topk_indices) {
  Operands op("pick_summaries");
  IndexerTopkArgs args;
  args.compressed = op.compressed(compressed);
  args.queries = op.slices("queries", queries, kAny, kAny, args.compressed.cache.width);
  args.weights = op.matrix<float>("weights", weights, args.queries.rows, args.queries.count);
  args.step = op.ragged_batch(step, args.queries.rows);
  args.topk_indices = op.matrix<int32_t>("picks", topk_indices, args.queries.rows);
  return op.finish(kernels.indexer_topk(args));
}

Graph sparse_attention(const KernelSet& kernels, handle queries, handle window, handle compressed, handle topk_indices,
                       handle sinks, float scale, handle step, handle out) {
  Operands op("sparse_attention");
  SparseAttentionArgs args;
  args.queries = op.slices("queries", queries);
  const int rows = args.queries.rows, heads = args.queries.count, width = args.queries.columns;
  args.window_size = nb::cast<int>(window.attr("size"));
  args.causal = nb::cast<bool>(window.attr("causal"));
  op.require(args.window_size > 0, "window", "must have a positive size");
  const Matrix<float> entries = op.matrix<float>("entries", window.attr("entries"), rows, width);
  args.window = history(op, entries, window.attr("recent"), args.window_size - args.causal);
  if (!compressed.is_none()) {
    args.compressed = op.compressed(compressed);
    op.require(args.compressed.cache.width == width, "summaries", "must be as wide as the queries");
  }
  if (!topk_indices.is_none()) args.topk_indices = op.matrix<int32_t>("picks", topk_indices, rows);
  args.sinks = op.vector("sinks", sinks, heads);
  args.scale = scale;
  args.step = op.ragged_batch(step, rows);
  args.out = op.slices("out", out, rows, heads, width);
  return op.finish(kernels.sparse_attention(args));
}

}  // namespace

void bind_summary_ops(nb::class_<KernelSet>& kernels) {
  kernels.def("rotate_pairs", rotate_pairs)
      .def("remember", cache_window)
      .def("summarize", compress_kv)
      .def("pick_summaries", indexer_topk)
      .def("sparse_attention", sparse_attention, nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg(),
           nb::arg(), nb::arg(), nb::arg());
}

}  // namespace surefoot
