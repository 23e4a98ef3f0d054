// The ops that move the embeddings of audio.
#include "bindings/operands.h"
#include "ops/audio_rows.h"

namespace surefoot {
namespace {

using nb::handle;

Graph store_mm_embeddings(const KernelSet&, handle embeddings, handle slots, handle cache) {
  Operands op("store_audio");
  auto kernel = std::make_unique<StoreMmEmbeddings>();
  kernel->cache = op.latent_cache(cache);
  kernel->embeddings = op.matrix<float>("embeddings", embeddings, Operands::kAny, kernel->cache.width);
  kernel->slots = op.column<int32_t>("slots", slots, kernel->embeddings.rows);
  return op.finish(std::move(kernel));
}

Graph merge_mm_embeddings(const KernelSet&, handle cache, handle step, handle mm_ends, int placeholder, handle out) {
  Operands op("embed_audio");
  auto kernel = std::make_unique<MergeMmEmbeddings>();
  kernel->cache = op.latent_cache(cache);
  kernel->out = op.matrix<float>("out", out, Operands::kAny, kernel->cache.width);
  kernel->step = op.ragged_batch(step, kernel->out.rows);
  kernel->token_ids = op.column<int32_t>("token_ids", step.attr("token_ids"), kernel->out.rows);
  kernel->slots = op.column<int32_t>("slots", step.attr("slots"), kernel->out.rows);
  kernel->mm_ends = op.column<int32_t>("audio_ends", mm_ends);
  kernel->placeholder = placeholder;
  return op.finish(std::move(kernel));
}

}  // namespace

void bind_audio_ops(nb::class_<KernelSet>& kernels) {
  kernels.def("store_audio", store_mm_embeddings).def("embed_audio", merge_mm_embeddings);
}

}  // namespace surefoot
