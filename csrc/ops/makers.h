// The kernels that have source files of their own, which are compiled for each instruction set.
#pragma once

#include "runtime/kernel.h"

namespace surefoot {

struct LinearArgs;
struct GroupedGemmArgs;
struct PagedAttentionArgs;
struct MlaAttentionArgs;
struct CausalConv1dArgs;
struct GatedDeltaRuleArgs;
struct LoraArgs;
struct IndexerTopkArgs;
struct SparseAttentionArgs;

namespace SUREFOOT_ISA {

KernelPtr make_linear(const LinearArgs& args);
KernelPtr make_grouped_gemm(const GroupedGemmArgs& args);

}  // namespace SUREFOOT_ISA

// The rest read no weights. An instruction set that has nothing new for them names the one whose copies it uses.
#ifndef SUREFOOT_BASE_ISA
#define SUREFOOT_BASE_ISA SUREFOOT_ISA
#endif

namespace SUREFOOT_BASE_ISA {

KernelPtr make_paged_attention(const PagedAttentionArgs& args);
KernelPtr make_mla_attention(const MlaAttentionArgs& args);
KernelPtr make_indexer_topk(const IndexerTopkArgs& args);
KernelPtr make_sparse_attention(const SparseAttentionArgs& args);
KernelPtr make_lora(const LoraArgs& args);
KernelPtr make_causal_conv1d(const CausalConv1dArgs& args);
KernelPtr make_gated_delta_rule(const GatedDeltaRuleArgs& args);

}  // namespace SUREFOOT_BASE_ISA
}  // namespace surefoot
