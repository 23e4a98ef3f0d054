// Compiled once for each instruction set, into the namespace that SUREFOOT_ISA names.
#include "kernels/attention.h"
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
    .gated_silu = make_gated_silu,
    .gather = make_gather,
    .rope_cache = make_rope_cache,
    .attention = make_attention,
    .sample = make_sample,
};

}  // namespace surefoot::SUREFOOT_ISA
