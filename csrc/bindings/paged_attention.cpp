// The ops of attention over the paged cache.
#include <limits>

#include "bindings/operands.h"

namespace surefoot {
namespace {

using nb::handle;

Graph rope_cache(const KernelSet& kernels, handle qkv, handle rope_table, handle cache, handle step) {
  Operands op("rope_cache");
  RopeCacheArgs args;
  args.cache = op.cache(cache);
  const int dim = args.cache.head_dim;
  op.require(dim % 2 == 0, "cache", "must have an even head size");
  args.qkv = op.activations("qkv", qkv);
  op.require(args.qkv.columns % dim == 0 && args.qkv.columns / dim >= 2 * args.cache.heads, "qkv",
             "must hold whole heads of queries, keys and values");
  constexpr Matrix<float> kNoAngles = {nullptr, std::numeric_limits<int>::max(), 0, 0};  // At any position.
  args.rope_table = rope_table.is_none() ? kNoAngles : op.matrix<float>("rope_table", rope_table);
  op.require(args.rope_table.columns % 2 == 0 && args.rope_table.columns <= dim, "rope_table",
             "must have an even width, at most that of a head");
  args.positions = op.column<int32_t>("positions", step.attr("positions"), args.qkv.rows);
  args.slots = op.column<int32_t>("slots", step.attr("slots"), args.qkv.rows);
  args.live = op.live_rows(step.attr("live_tokens"), args.qkv.rows);
  return op.finish(kernels.rope_cache(args));
}

RelativeBias relative_bias(Operands& op, handle given, int tokens, int heads) {
  RelativeBias bias;
  bias.profiles = op.activations("profiles", given.attr("profiles"));
  bias.states = op.matrix<float>("states", given.attr("states"), tokens, heads * bias.rank());
  bias.log_floor = nb::cast<float>(given.attr("log_floor"));
  bias.log_alpha = nb::cast<float>(given.attr("log_alpha"));
  op.require(bias.log_floor > 0, "log_floor", "must be positive");
  return bias;
}

Graph paged_attention(const KernelSet& kernels, handle queries, handle cache, handle step, handle block_table,
                      float scale, handle mask, handle out, handle bias) {
  Operands op("attention");
  PagedAttentionArgs args;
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
  if (!bias.is_none()) args.bias = relative_bias(op, bias, args.out.rows, args.out.columns / args.cache.head_dim);
  return op.finish(kernels.paged_attention(args));
}

}  // namespace

void bind_attention_ops(nb::class_<KernelSet>& kernels) {
  kernels.def("rope_cache", rope_cache, nb::arg(), nb::arg().none(), nb::arg(), nb::arg())
      .def("attention", paged_attention, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg("bias").none() = nb::none());
}

}  // namespace surefoot
