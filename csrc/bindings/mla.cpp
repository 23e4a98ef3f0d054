// The ops of latent attention.
#include "bindings/operands.h"

namespace surefoot {
namespace {

using nb::handle;
constexpr int kAny = Operands::kAny;

Graph mla_rope_cache(const KernelSet& kernels, handle queries, handle entries, handle rope_table, bool pairs,
                     handle cache, handle step) {
  Operands op("rope_latent");
  MlaRopeCacheArgs args = {};
  args.cache = op.latent_cache(cache);
  args.entries = op.matrix<float>("entries", entries, kAny, args.cache.width);
  args.queries = op.slices("queries", queries, args.entries.rows);
  op.require(args.queries.columns % 2 == 0 && args.queries.columns < args.cache.width, "queries",
             "must have an even width, less than the cache's");
  if (!rope_table.is_none()) args.rope_table = op.matrix<float>("rope_table", rope_table, kAny, args.queries.columns);
  args.pairs = pairs;
  args.positions = op.column<int32_t>("positions", step.attr("positions"), args.entries.rows);
  args.slots = op.column<int32_t>("slots", step.attr("slots"), args.entries.rows);
  args.live = op.live_rows(step.attr("live_tokens"), args.entries.rows);
  return op.finish(kernels.mla_rope_cache(args));
}

Graph mla_attention(const KernelSet& kernels, handle absorbed, handle rotated, handle cache, handle step,
                    handle block_table, float scale, handle out) {
  Operands op("latent_attention");
  MlaAttentionArgs args;
  args.cache = op.latent_cache(cache);
  args.absorbed = op.slices("folded", absorbed);
  const int rows = args.absorbed.rows, heads = args.absorbed.count, rank = args.absorbed.columns;
  op.require(rank < args.cache.width, "folded", "must be narrower than the cache");
  args.rotated = op.slices("rotated", rotated, rows, heads, args.cache.width - rank);
  args.request_rows = op.column<int32_t>("request_rows", step.attr("request_rows"));
  args.query_starts = op.column<int32_t>("query_starts", step.attr("query_starts"), args.request_rows.size + 1);
  args.positions = op.column<int32_t>("positions", step.attr("positions"), rows);
  args.block_table = op.matrix<int32_t>("block_table", block_table);
  args.scale = scale;
  args.out = op.slices("out", out, rows, heads, rank);
  return op.finish(kernels.mla_attention(args));
}

}  // namespace

void bind_latent_ops(nb::class_<KernelSet>& kernels) {
  kernels.def("rope_latent", mla_rope_cache, nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg())
      .def("latent_attention", mla_attention);
}

}  // namespace surefoot
