// Each op checks its operands and returns a graph of one kernel call. It computes nothing.
#include "bindings/operands.h"

namespace surefoot {
namespace {

using nb::handle;
constexpr int kAny = Operands::kAny;

Graph pack(const KernelSet& kernels, handle source, handle stack, int matrix) {
  Operands op("pack");
  return op.finish(kernels.pack(op.packing(source, stack, matrix)));
}

Graph embed(const KernelSet& kernels, handle token_ids, handle table, handle out, handle live) {
  Operands op("embed");
  EmbedArgs args;
  args.token_ids = op.column<int32_t>("token_ids", token_ids);
  args.table = op.weight(table);
  args.out = op.matrix<float>("out", out, args.token_ids.size, args.table.inputs);
  args.live = op.live_rows(live, args.out.rows);
  return op.finish(kernels.embed(args));
}

Graph linear(const KernelSet& kernels, handle input, handle weight, handle bias, handle out, handle live) {
  Operands op("linear");
  LinearArgs args;
  args.weight = op.weight(weight);
  args.input = op.matrix<float>("input", input, kAny, args.weight.inputs);
  args.bias = bias.is_none() ? nullptr : op.vector("bias", bias, args.weight.outputs);
  args.out = op.matrix<float>("out", out, args.input.rows, args.weight.outputs);
  op.require(args.out.data != args.input.data, "out", "must not be the input");
  args.live = op.live_rows(live, args.out.rows);
  return op.finish(kernels.linear(args));
}

Graph add_norm(const KernelSet& kernels, handle hidden, handle residual, handle weight, float epsilon, handle out,
               handle live) {
  Operands op("add_norm");
  AddNormArgs args;
  args.residual = op.activations("residual", residual);
  const int rows = args.residual.rows, width = args.residual.columns;
  if (!hidden.is_none()) args.hidden = op.matrix<float>("hidden", hidden, rows, width);
  args.weight = op.vector("weight", weight, width);
  args.epsilon = epsilon;
  args.out = op.matrix<float>("out", out, rows, width);
  args.live = op.live_rows(live, args.out.rows);
  return op.finish(kernels.add_norm(args));
}

Graph head_norm(const KernelSet& kernels, handle heads, handle weight, float epsilon, handle live) {
  Operands op("head_norm");
  HeadNormArgs args;
  args.heads = op.activations("heads", heads);
  args.head_dim = op.column<float>("weight", weight).size;
  op.require(args.head_dim > 0 && args.heads.columns % args.head_dim == 0, "heads", "must hold whole heads");
  args.weight = op.vector("weight", weight, args.head_dim);
  args.epsilon = epsilon;
  args.live = op.live_rows(live, args.heads.rows);
  return op.finish(kernels.head_norm(args));
}

Graph add(const KernelSet& kernels, handle first, handle second, float scale, handle out, handle live) {
  Operands op("add");
  AddArgs args;
  args.out = op.activations("out", out);
  if (!first.is_none()) args.first = op.matrix<float>("first", first, args.out.rows, args.out.columns);
  args.second = op.matrix<float>("second", second, args.out.rows, args.out.columns);
  args.scale = scale;
  args.live = op.live_rows(live, args.out.rows);
  return op.finish(kernels.add(args));
}

Graph gated_silu(const KernelSet& kernels, handle gate_up, handle out, handle live) {
  Operands op("gated_silu");
  GatedSiluArgs args;
  args.out = op.activations("out", out);
  args.gate_up = op.matrix<float>("gate_up", gate_up, args.out.rows, 2 * args.out.columns);
  args.live = op.live_rows(live, args.out.rows);
  return op.finish(kernels.gated_silu(args));
}

Graph gate(const KernelSet& kernels, handle values, handle gates, bool silu, handle live) {
  Operands op("gate");
  GateArgs args;
  args.values = op.activations("values", values);
  args.gates = op.matrix<float>("gates", gates, args.values.rows);
  op.require(args.gates.columns == 1 || args.gates.columns == args.values.columns, "gates",
             "must have one column, or one for each value");
  args.silu = silu;
  args.live = op.live_rows(live, args.values.rows);
  return op.finish(kernels.gate(args));
}

Graph gather(const KernelSet& kernels, handle source, handle indices, handle out, handle live) {
  Operands op("gather");
  GatherArgs args;
  args.source = op.activations("source", source);
  args.indices = op.column<int32_t>("indices", indices);
  args.out = op.matrix<float>("out", out, args.indices.size, args.source.columns);
  args.live = op.live_rows(live, args.out.rows);
  return op.finish(kernels.gather(args));
}

Graph rope_cache(const KernelSet& kernels, handle qkv, handle rope_table, handle cache, handle step) {
  Operands op("rope_cache");
  RopeCacheArgs args;
  args.cache = op.cache(cache);
  const int dim = args.cache.head_dim;
  op.require(dim % 2 == 0, "cache", "must have an even head size");
  args.qkv = op.activations("qkv", qkv);
  op.require(args.qkv.columns % dim == 0 && args.qkv.columns / dim >= 2 * args.cache.heads, "qkv",
             "must hold whole heads of queries, keys and values");
  args.rope_table = op.matrix<float>("rope_table", rope_table);
  op.require(args.rope_table.columns % 2 == 0 && args.rope_table.columns <= dim, "rope_table",
             "must have an even width, at most that of a head");
  args.positions = op.column<int32_t>("positions", step.attr("positions"), args.qkv.rows);
  args.slots = op.column<int32_t>("slots", step.attr("slots"), args.qkv.rows);
  args.live = op.live_rows(step.attr("live_tokens"), args.qkv.rows);
  return op.finish(kernels.rope_cache(args));
}

Graph attention(const KernelSet& kernels, handle queries, handle cache, handle step, handle block_table, float scale,
                handle mask, handle out) {
  Operands op("attention");
  AttentionArgs args;
  args.cache = op.cache(cache);
  args.queries = op.activations("queries", queries);
  op.require(args.queries.columns % (args.cache.heads * args.cache.head_dim) == 0, "queries",
             "must have a whole number of heads for each cached head");
  args.request_rows = op.column<int32_t>("request_rows", step.attr("request_rows"));
  args.query_starts = op.column<int32_t>("query_starts", step.attr("query_starts"), args.request_rows.size + 1);
  args.positions = op.column<int32_t>("positions", step.attr("positions"), args.queries.rows);
  args.block_table = op.matrix<int32_t>("block_table", block_table);
  args.scale = scale;
  args.causal = nb::cast<bool>(mask.attr("causal"));
  args.window = mask.attr("window").is_none() ? 0 : nb::cast<int>(mask.attr("window"));
  args.out = op.matrix<float>("out", out, args.queries.rows, args.queries.columns);
  return op.finish(kernels.attention(args));
}

}  // namespace

void bind_model_ops(nb::class_<KernelSet>& kernels) {
  kernels.def("pack", pack)
      .def("embed", embed)
      .def("linear", linear, nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg())
      .def("add_norm", add_norm, nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg())
      .def("head_norm", head_norm)
      .def("add", add, nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg())
      .def("gated_silu", gated_silu)
      .def("gate", gate)
      .def("gather", gather)
      .def("rope_cache", rope_cache)
      .def("attention", attention);
}

}  // namespace surefoot
