#pragma once

#include <vector>

#include "gemm/packed_weight.h"
#include "ops/activation.h"
#include "ops/hyper_connections.h"
#include "ops/input_batch.h"
#include "ops/linear_attention.h"
#include "ops/lora.h"
#include "ops/mla.h"
#include "ops/moe.h"
#include "ops/paged_attention.h"
#include "ops/sparse_attention.h"
#include "ops/spec_decode.h"
#include "runtime/kernel.h"

namespace surefoot {

// The vector kernels, as compiled for one instruction set.
struct KernelSet {
  const char* name;
  KernelPtr (*pack)(const PackArgs&);
  KernelPtr (*embed)(const EmbedArgs&);
  KernelPtr (*linear)(const LinearArgs&);
  KernelPtr (*fused_add_rms_norm)(const FusedAddNormArgs&);
  KernelPtr (*head_rms_norm)(const HeadRmsNormArgs&);
  KernelPtr (*add)(const AddArgs&);
  KernelPtr (*silu_and_mul)(const SiluAndMulArgs&);
  KernelPtr (*gather)(const GatherArgs&);
  KernelPtr (*rope_cache)(const RopeCacheArgs&);
  KernelPtr (*paged_attention)(const PagedAttentionArgs&);
  KernelPtr (*gate)(const GateArgs&);
  KernelPtr (*grouped_gemm)(const GroupedGemmArgs&);
  KernelPtr (*moe_topk)(const MoeTopkArgs&);
  KernelPtr (*moe_sum)(const MoeSumArgs&);
  KernelPtr (*mla_rope_cache)(const MlaRopeCacheArgs&);
  KernelPtr (*mla_attention)(const MlaAttentionArgs&);
  KernelPtr (*causal_conv1d)(const CausalConv1dArgs&);
  KernelPtr (*gated_delta_rule)(const GatedDeltaRuleArgs&);
  KernelPtr (*weigh_residuals)(const WeighResidualsArgs&);
  KernelPtr (*hyper_gates)(const HyperGatesArgs&);
  KernelPtr (*hyper_write)(const HyperWriteArgs&);
  KernelPtr (*rotate_pairs)(const RotatePairsArgs&);
  KernelPtr (*cache_window)(const CacheWindowArgs&);
  KernelPtr (*compress_kv)(const CompressKVArgs&);
  KernelPtr (*indexer_topk)(const IndexerTopkArgs&);
  KernelPtr (*sparse_attention)(const SparseAttentionArgs&);
  KernelPtr (*lora)(const LoraArgs&);
  KernelPtr (*sample)(const SampleArgs&);
  KernelPtr (*draft_block_conv)(const DraftBlockConvArgs&);
  KernelPtr (*soft_cap)(const SoftCapArgs&);
  KernelPtr (*scatter_logits)(const ScatterLogitsArgs&);
  KernelPtr (*select_candidates)(const SelectCandidatesArgs&);
};

// The matmuls of quantized weights, as compiled for one kind of integer dot product.
struct IntegerKernels {
  KernelPtr (*linear)(const LinearArgs&);
  KernelPtr (*grouped_gemm)(const GroupedGemmArgs&);
};

// Those that this processor can run, the fastest first.
std::vector<const KernelSet*> supported_kernel_sets();
// The fastest that go with `kernels` on this processor. Its choices all give the same bits.
const IntegerKernels& integer_kernels(const KernelSet& kernels);

}  // namespace surefoot
