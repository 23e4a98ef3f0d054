// The kernels that have source files of their own, which are compiled for each instruction set.
#pragma once

#include "runtime/kernel.h"

namespace surefoot {

struct LinearArgs;
struct GroupedLinearArgs;
struct AttentionArgs;
struct LatentAttentionArgs;
struct CausalConvArgs;
struct DeltaRuleArgs;
struct AdaptArgs;
struct PickSummariesArgs;
struct SparseAttentionArgs;

namespace SUREFOOT_ISA {

KernelPtr make_linear(const LinearArgs& args);
KernelPtr make_grouped_linear(const GroupedLinearArgs& args);

}  // namespace SUREFOOT_ISA

// The rest read no weights. An instruction set that has nothing new for them names the one whose copies it uses.
#ifndef SUREFOOT_BASE_ISA
#define SUREFOOT_BASE_ISA SUREFOOT_ISA
#endif

namespace SUREFOOT_BASE_ISA {

KernelPtr make_attention(const AttentionArgs& args);
KernelPtr make_latent_attention(const LatentAttentionArgs& args);
KernelPtr make_pick_summaries(const PickSummariesArgs& args);
KernelPtr make_sparse_attention(const SparseAttentionArgs& args);
KernelPtr make_adapt(const AdaptArgs& args);
KernelPtr make_causal_conv(const CausalConvArgs& args);
KernelPtr make_delta_rule(const DeltaRuleArgs& args);

}  // namespace SUREFOOT_BASE_ISA
}  // namespace surefoot
