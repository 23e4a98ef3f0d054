// Compiled once for each instruction set, into the namespace that SUREFOOT_ISA names.
#include "dispatch.h"
#include "gemm/pack.h"
#include "ops/block_rows.h"
#include "ops/common/rope.h"
#include "ops/common/rowwise.h"
#include "ops/embed.h"
#include "ops/experts.h"
#include "ops/makers.h"
#include "ops/sample.h"
#include "ops/streams.h"
#include "ops/summarize.h"

#define SUREFOOT_QUOTE(name) #name
#define SUREFOOT_NAME_OF(macro) SUREFOOT_QUOTE(macro)

namespace surefoot::SUREFOOT_ISA {

using namespace SUREFOOT_BASE_ISA;

extern const KernelSet kKernelSet;
constinit const KernelSet kKernelSet = {
    .name = SUREFOOT_NAME_OF(SUREFOOT_ISA),
    .pack = make_pack,
    .embed = make_embed,
    .linear = make_linear,
    .fused_add_rms_norm = make_fused_add_rms_norm,
    .head_rms_norm = make_head_rms_norm,
    .add = make_add,
    .silu_and_mul = make_silu_and_mul,
    .gather = make_gather,
    .rope_cache = make_rope_cache,
    .paged_attention = make_paged_attention,
    .gate = make_gate,
    .grouped_gemm = make_grouped_gemm,
    .moe_topk = make_moe_topk,
    .moe_sum = make_moe_sum,
    .mla_rope_cache = make_mla_rope_cache,
    .mla_attention = make_mla_attention,
    .causal_conv1d = make_causal_conv1d,
    .gated_delta_rule = make_gated_delta_rule,
    .weigh_residuals = make_on_residuals<WeighResidualsArgs, weigh_residuals_row>,
    .hyper_gates = make_on_residuals<HyperGatesArgs, hyper_gates_row>,
    .hyper_write = make_on_residuals<HyperWriteArgs, hyper_write_row>,
    .rotate_pairs = make_rotate_pairs,
    .cache_window = make_cache_window,
    .compress_kv = make_compress_kv,
    .indexer_topk = make_indexer_topk,
    .sparse_attention = make_sparse_attention,
    .lora = make_lora,
    .sample = make_sample,
    .draft_block_conv = make_draft_block_conv,
    .soft_cap = make_soft_cap,
    .scatter_logits = make_scatter_logits,
    .select_candidates = make_select_candidates,
};

}  // namespace surefoot::SUREFOOT_ISA
