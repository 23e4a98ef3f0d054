#include <limits>

#include "bindings/operands.h"

namespace surefoot {
namespace {

KVCache kv_cache(Operands& op, const Operand& cache) {
  const Tensor keys = op.tensor("keys", cache.attr("keys")), values = op.tensor("values", cache.attr("values"));
  op.check_shape("keys", keys, {kAny, kAny, kAny, kAny});
  const int64_t blocks = keys.size(0), block_size = keys.size(1), heads = keys.size(2), dim = keys.size(3);
  op.require(!keys.empty() && block_size % kLanes == 0, "keys", "must have blocks of a multiple of 16 tokens");
  op.require(dim % 2 == 0, "cache", "must have an even head size");
  op.require(values.dtype == keys.dtype, "values", "must have the dtype of the keys");
  op.check_shape("values", values, {blocks, block_size, heads, dim});
  const Dtype dtype = keys.dtype == Dtype::kUInt8 ? keys.dtype : op.float_dtype("keys", keys);
  KVCache view = {keys.data, values.data, dtype, keys.size(0), keys.size(1), keys.size(2), keys.size(3)};
  const int64_t width = view.value_width();
  op.check_strides("keys", keys, {heads * dim * block_size, 1, dim * block_size, block_size});
  op.check_strides("values", values, {heads * block_size * width, width, block_size * width, 1});
  if (dtype == Dtype::kUInt8) {
    view.scales =
        fp8_scales(op, cache, {blocks, block_size, heads, 2}, {heads * 2 * block_size, 1, 2 * block_size, block_size});
  }
  return view;
}

HeadNorms head_norms(Operands& op, const Operand& given, int head_dim) {
  const auto weight = [&](const char* name) -> const float* {
    return given.attr(name).is_none() ? nullptr : op.vector(name, given.attr(name), head_dim);
  };
  return {weight("query_weight"), weight("key_weight"), weight("value_weight"), given.attr("epsilon").as_float()};
}

RelativeBias relative_bias(Operands& op, const Operand& given, int tokens, int heads) {
  RelativeBias bias;
  bias.profiles = op.activations("profiles", given.attr("profiles"));
  bias.states = op.matrix<float>("states", given.attr("states"), tokens, heads * bias.rank());
  bias.log_floor = given.attr("log_floor").as_float();
  bias.log_alpha = given.attr("log_alpha").as_float();
  op.require(bias.log_floor > 0, "log_floor", "must be positive");
  return bias;
}

}  // namespace

BFloat16* fp8_scales(Operands& op, const Operand& cache, Operands::Sizes shape, Operands::Sizes strides) {
  const Tensor scales = op.tensor("scales", cache.attr("scales"));
  op.require(scales.dtype == Dtype::kBFloat16, "scales", "must be bfloat16");
  op.check_shape("scales", scales, shape);
  op.check_strides("scales", scales, strides);
  return static_cast<BFloat16*>(scales.data);
}

Matrix<float> partial_rope_table(Operands& op, const Operand& table, int head_dim) {
  const Matrix<float> view = op.matrix<float>("rope_table", table);
  op.require(view.columns % 2 == 0 && view.columns <= head_dim, "rope_table",
             "must have an even width, at most that of a head");
  return view;
}

RopeArgs bind_rope(Operands& op) {
  const auto [heads, rope_table, step] = op.arguments<3>();
  RopeArgs args;
  args.heads = op.slices("heads", heads);
  args.rope_table = partial_rope_table(op, rope_table, args.heads.columns);
  args.positions = op.column<int32_t>("positions", step.attr("positions"), args.heads.rows);
  args.live = op.live_rows(step.attr("live_tokens"), args.heads.rows);
  return args;
}

RopeCacheArgs bind_rope_cache(Operands& op) {
  const auto [qkv, rope_table, cache, step, norms] = op.arguments<5>(/*optional=*/1);
  RopeCacheArgs args;
  args.cache = kv_cache(op, cache);
  const int dim = args.cache.head_dim;
  args.qkv = op.activations("qkv", qkv);
  op.require(args.qkv.columns % dim == 0 && args.qkv.columns / dim >= 2 * args.cache.heads, "qkv",
             "must hold whole heads of queries, keys and values");
  constexpr Matrix<float> kNoAngles = {nullptr, std::numeric_limits<int>::max(), 0, 0};  // At any position.
  args.rope_table = rope_table.is_none() ? kNoAngles : partial_rope_table(op, rope_table, dim);
  args.positions = op.column<int32_t>("positions", step.attr("positions"), args.qkv.rows);
  args.slots = op.column<int32_t>("slots", step.attr("slots"), args.qkv.rows);
  args.live = op.live_rows(step.attr("live_tokens"), args.qkv.rows);
  if (!norms.is_none()) args.norms = head_norms(op, norms, dim);
  return args;
}

PagedAttentionArgs bind_paged_attention(Operands& op) {
  const auto [queries, cache, step, block_table, scale, mask, out, bias, sinks] = op.arguments<9>(/*optional=*/2);
  PagedAttentionArgs args;
  args.cache = kv_cache(op, cache);
  args.queries = op.activations("queries", queries);
  op.require(args.queries.columns % (args.cache.heads * args.cache.head_dim) == 0, "queries",
             "must have a whole number of heads for each cached head");
  args.step = ragged_batch(op, step, args.queries.rows);
  args.block_table = op.matrix<int32_t>("block_table", block_table);
  args.scale = scale.as_float();
  args.causal = mask.attr("causal").as_bool();
  args.window = mask.attr("window").is_none() ? 0 : mask.attr("window").as_int();
  if (const Operand last_keys = mask.attr("last_keys"); !last_keys.is_none()) {
    args.last_keys = op.column<int32_t>("last_keys", last_keys, args.queries.rows);
  }
  args.out = op.matrix<float>("out", out, args.queries.rows, args.queries.columns);
  if (!bias.is_none()) args.bias = relative_bias(op, bias, args.out.rows, args.out.columns / args.cache.head_dim);
  if (!sinks.is_none()) args.sinks = op.vector("sinks", sinks, args.out.columns / args.cache.head_dim);
  return args;
}

}  // namespace surefoot
