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
    .add_norm = make_add_norm,
    .head_norm = make_head_norm,
    .add = make_add,
    .gated_silu = make_gated_silu,
    .gather = make_gather,
    .rope_cache = make_rope_cache,
    .attention = make_attention,
    .gate = make_gate,
    .grouped_linear = make_grouped_linear,
    .route = make_route,
    .mix = make_mix,
    .rope_latent = make_rope_latent,
    .latent_attention = make_latent_attention,
    .causal_conv = make_causal_conv,
    .delta_rule = make_delta_rule,
    .weigh_streams = make_on_streams<WeighStreamsArgs, weigh_streams_row>,
    .hyper_gates = make_on_streams<HyperGatesArgs, hyper_gates_row>,
    .hyper_write = make_on_streams<HyperWriteArgs, hyper_write_row>,
    .rotate_pairs = make_rotate_pairs,
    .remember = make_remember,
    .summarize = make_summarize,
    .pick_summaries = make_pick_summaries,
    .sparse_attention = make_sparse_attention,
    .adapt = make_adapt,
    .sample = make_sample,
    .block_conv = make_block_conv,
    .soft_cap = make_soft_cap,
    .spread = make_spread,
    .select = make_select,
};

}  // namespace surefoot::SUREFOOT_ISA
