// Compiled once for each instruction set, into the namespace that SUREFOOT_ISA names.
#include "kernels/attention.h"
#include "kernels/block_rows.h"
#include "kernels/isa.h"
#include "kernels/linear.h"
#include "kernels/rowwise.h"
#include "kernels/sample.h"

#define SUREFOOT_QUOTE(name) #name
#define SUREFOOT_NAME_OF(macro) SUREFOOT_QUOTE(macro)

namespace surefoot::SUREFOOT_ISA {

extern const KernelSet kKernelSet;
constinit const KernelSet kKernelSet = {
    .name = SUREFOOT_NAME_OF(SUREFOOT_ISA),
    .embed = make_embed,
    .linear = make_linear,
    .add_norm = make_add_norm,
    .head_norm = make_head_norm,
    .add = make_add,
    .gated_silu = make_gated_silu,
    .gather = make_gather,
    .rope_cache = make_rope_cache,
    .attention = make_attention,
    .sample = make_sample,
    .block_conv = make_block_conv,
    .soft_cap = make_soft_cap,
    .spread = make_spread,
    .select = make_select,
};

}  // namespace surefoot::SUREFOOT_ISA
