// The list of ops, and their kernels for each instruction set.
#pragma once

#include <vector>

#include "ops/activation.h"
#include "ops/embedding.h"
#include "ops/gemm.h"
#include "ops/hyper_connections.h"
#include "ops/input_batch.h"
#include "ops/linear_attention.h"
#include "ops/lora.h"
#include "ops/mla.h"
#include "ops/moe.h"
#include "ops/norm.h"
#include "ops/paged_attention.h"
#include "ops/sampler.h"
#include "ops/sparse_attention.h"
#include "ops/spec_decode.h"
#include "runtime/kernel.h"

// Each op's name, its arguments, and what Python calls it. The topic's file in ops/ defines `make_NAME`, which makes a
// kernel from the arguments, and its file in bindings/ defines `bind_NAME`, which makes them from Python's operands.
#define SUREFOOT_OPS(OP)                                             \
  /* gemm */                                                         \
  OP(pack, PackArgs, "pack")                                         \
  OP(linear, LinearArgs, "linear")                                   \
  OP(grouped_gemm, GroupedGemmArgs, "grouped_linear")                \
  /* norm */                                                         \
  OP(fused_add_rms_norm, FusedAddNormArgs, "add_norm")               \
  OP(fused_add_layer_norm, FusedAddNormArgs, "add_layer_norm")       \
  OP(head_rms_norm, HeadRmsNormArgs, "head_norm")                    \
  /* activation */                                                   \
  OP(silu_and_mul, SiluAndMulArgs, "gated_silu")                     \
  OP(gate, GateArgs, "gate")                                         \
  OP(gelu, GeluArgs, "gelu")                                         \
  OP(soft_cap, SoftCapArgs, "soft_cap")                              \
  OP(add, AddArgs, "add")                                            \
  /* embedding */                                                    \
  OP(embed, EmbedArgs, "embed")                                      \
  OP(gather, GatherArgs, "gather")                                   \
  OP(store_mm_embeddings, StoreMmEmbeddingsArgs, "store_audio")      \
  OP(merge_mm_embeddings, MergeMmEmbeddingsArgs, "embed_audio")      \
  /* paged_attention */                                              \
  OP(rope_cache, RopeCacheArgs, "rope_cache")                        \
  OP(paged_attention, PagedAttentionArgs, "attention")               \
  /* mla */                                                          \
  OP(mla_rope_cache, MlaRopeCacheArgs, "rope_latent")                \
  OP(mla_attention, MlaAttentionArgs, "latent_attention")            \
  /* sparse_attention */                                             \
  OP(rotate_pairs, RotatePairsArgs, "rotate_pairs")                  \
  OP(cache_window, CacheWindowArgs, "remember")                      \
  OP(compress_kv, CompressKVArgs, "summarize")                       \
  OP(indexer_topk, IndexerTopkArgs, "pick_summaries")                \
  OP(sparse_attention, SparseAttentionArgs, "sparse_attention")      \
  /* linear_attention */                                             \
  OP(mark_state, MarkStateArgs, "mark_state")                        \
  OP(causal_conv1d, CausalConv1dArgs, "causal_conv")                 \
  OP(gated_delta_rule, GatedDeltaRuleArgs, "delta_rule")             \
  /* moe */                                                          \
  OP(moe_topk, MoeTopkArgs, "route")                                 \
  OP(moe_sum, MoeSumArgs, "mix")                                     \
  /* hyper_connections */                                            \
  OP(weigh_residuals, WeighResidualsArgs, "weigh_streams")           \
  OP(hyper_gates, HyperGatesArgs, "hyper_gates")                     \
  OP(hyper_write, HyperWriteArgs, "hyper_write")                     \
  /* lora */                                                         \
  OP(token_requests, TokenRequestsArgs, "token_requests")            \
  OP(lora, LoraArgs, "adapt")                                        \
  /* sampler */                                                      \
  OP(sample, SampleArgs, "sample")                                   \
  /* input_batch */                                                  \
  OP(prepare_inputs, PrepareInputsArgs, "prepare")                   \
  OP(accept, AcceptArgs, "accept")                                   \
  /* spec_decode */                                                  \
  OP(append_draft, AppendDraftArgs, "append_draft")                  \
  OP(ngram, NgramArgs, "ngram")                                      \
  OP(draft_block_conv, DraftBlockConvArgs, "block_conv")             \
  OP(scatter_logits, ScatterLogitsArgs, "spread")                    \
  OP(select_candidates, SelectCandidatesArgs, "select")              \
  OP(prepare_draft_blocks, PrepareDraftBlocksArgs, "prepare_blocks") \
  OP(extend_drafts, ExtendDraftsArgs, "extend_drafts")               \
  OP(share_drafts, ShareDraftsArgs, "share_drafts")

namespace surefoot {

// What SUREFOOT_ISA chooses: a way to make each op's kernel.
struct KernelSet {
  const char* name;
#define SUREFOOT_FIELD(op, Args, python_name) KernelPtr (*op)(const Args&);
  SUREFOOT_OPS(SUREFOOT_FIELD)
#undef SUREFOOT_FIELD
};

// Those that this processor can run, the fastest first.
const std::vector<KernelSet>& supported_kernel_sets();

}  // namespace surefoot
