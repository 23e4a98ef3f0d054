// The list of ops, and their kernels for each instruction set.
#pragma once

#include <vector>

#include "ops/activation.h"
#include "ops/embedding.h"
#include "ops/gemm.h"
#include "ops/hyper_connections.h"
#include "ops/image_positions.h"
#include "ops/input_batch.h"
#include "ops/linear_attention.h"
#include "ops/lookup.h"
#include "ops/lora.h"
#include "ops/mla.h"
#include "ops/moe.h"
#include "ops/norm.h"
#include "ops/paged_attention.h"
#include "ops/sampler.h"
#include "ops/sparse_attention.h"
#include "ops/spec_decode.h"
#include "runtime/kernel.h"

// Each op's name, which is also Python's, and its arguments. The topic's file in ops/ defines `make_NAME`, which makes
// a kernel from the arguments, and its file in bindings/ defines `bind_NAME`, which makes them from Python's operands.
#define SUREFOOT_OPS(OP)                           \
  /* gemm */                                       \
  OP(pack, PackArgs)                               \
  OP(linear, LinearArgs)                           \
  OP(grouped_gemm, GroupedGemmArgs)                \
  /* norm */                                       \
  OP(fused_add_rms_norm, FusedAddNormArgs)         \
  OP(fused_add_layer_norm, FusedAddNormArgs)       \
  OP(head_rms_norm, HeadRmsNormArgs)               \
  /* activation */                                 \
  OP(act_and_mul, ActAndMulArgs)                   \
  OP(gate, GateArgs)                               \
  OP(gelu, GeluArgs)                               \
  OP(soft_cap, SoftCapArgs)                        \
  OP(add, AddArgs)                                 \
  /* embedding */                                  \
  OP(embed, EmbedArgs)                             \
  OP(gather, GatherArgs)                           \
  OP(store_mm_embeddings, StoreMmEmbeddingsArgs)   \
  OP(merge_mm_embeddings, MergeMmEmbeddingsArgs)   \
  /* paged_attention */                            \
  OP(rope, RopeArgs)                               \
  OP(rope_cache, RopeCacheArgs)                    \
  OP(paged_attention, PagedAttentionArgs)          \
  /* image_positions */                            \
  OP(mrope, MropeArgs)                             \
  OP(image_last_keys, ImageLastKeysArgs)           \
  /* mla */                                        \
  OP(mla_rope_cache, MlaRopeCacheArgs)             \
  OP(mla_attention, MlaAttentionArgs)              \
  /* sparse_attention */                           \
  OP(rotate_pairs, RotatePairsArgs)                \
  OP(cache_window, CacheWindowArgs)                \
  OP(compress_kv, CompressKVArgs)                  \
  OP(indexer_topk, IndexerTopkArgs)                \
  OP(sparse_attention, SparseAttentionArgs)        \
  /* linear_attention */                           \
  OP(mark_state, MarkStateArgs)                    \
  OP(causal_conv1d, CausalConv1dArgs)              \
  OP(gated_delta_rule, GatedDeltaRuleArgs)         \
  /* moe */                                        \
  OP(moe_topk, MoeTopkArgs)                        \
  OP(moe_sum, MoeSumArgs)                          \
  /* hyper_connections */                          \
  OP(weigh_residuals, WeighResidualsArgs)          \
  OP(hyper_gates, HyperGatesArgs)                  \
  OP(hyper_write, HyperWriteArgs)                  \
  /* lora */                                       \
  OP(token_requests, TokenRequestsArgs)            \
  OP(lora, LoraArgs)                               \
  /* sampler */                                    \
  OP(sample, SampleArgs)                           \
  /* input_batch */                                \
  OP(prepare_inputs, PrepareInputsArgs)            \
  OP(accept, AcceptArgs)                           \
  /* lookup */                                     \
  OP(lookup, LookupArgs)                           \
  OP(cache_reply, CacheReplyArgs)                  \
  /* spec_decode */                                \
  OP(append_draft, AppendDraftArgs)                \
  OP(draft_block_conv, DraftBlockConvArgs)         \
  OP(scatter_columns, ScatterColumnsArgs)          \
  OP(select_candidates, SelectCandidatesArgs)      \
  OP(prepare_chain, PrepareChainArgs)              \
  OP(prepare_draft_blocks, PrepareDraftBlocksArgs) \
  OP(extend_drafts, ExtendDraftsArgs)              \
  OP(share_drafts, ShareDraftsArgs)

namespace surefoot {

// What SUREFOOT_ISA chooses: a way to make each op's kernel.
struct KernelSet {
  const char* name;
#define SUREFOOT_FIELD(op, Args) KernelPtr (*op)(const Args&);
  SUREFOOT_OPS(SUREFOOT_FIELD)
#undef SUREFOOT_FIELD
};

// Those that this processor can run, the fastest first.
const std::vector<KernelSet>& supported_kernel_sets();

}  // namespace surefoot
