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
  KernelPtr (*add_norm)(const AddNormArgs&);
  KernelPtr (*head_norm)(const HeadNormArgs&);
  KernelPtr (*add)(const AddArgs&);
  KernelPtr (*gated_silu)(const GatedSiluArgs&);
  KernelPtr (*gather)(const GatherArgs&);
  KernelPtr (*rope_cache)(const RopeCacheArgs&);
  KernelPtr (*attention)(const AttentionArgs&);
  KernelPtr (*gate)(const GateArgs&);
  KernelPtr (*grouped_linear)(const GroupedLinearArgs&);
  KernelPtr (*route)(const RouteArgs&);
  KernelPtr (*mix)(const MixArgs&);
  KernelPtr (*rope_latent)(const RopeLatentArgs&);
  KernelPtr (*latent_attention)(const LatentAttentionArgs&);
  KernelPtr (*causal_conv)(const CausalConvArgs&);
  KernelPtr (*delta_rule)(const DeltaRuleArgs&);
  KernelPtr (*weigh_streams)(const WeighStreamsArgs&);
  KernelPtr (*hyper_gates)(const HyperGatesArgs&);
  KernelPtr (*hyper_write)(const HyperWriteArgs&);
  KernelPtr (*rotate_pairs)(const RotatePairsArgs&);
  KernelPtr (*remember)(const RememberArgs&);
  KernelPtr (*summarize)(const SummarizeArgs&);
  KernelPtr (*pick_summaries)(const PickSummariesArgs&);
  KernelPtr (*sparse_attention)(const SparseAttentionArgs&);
  KernelPtr (*adapt)(const AdaptArgs&);
  KernelPtr (*sample)(const SampleArgs&);
  KernelPtr (*block_conv)(const BlockConvArgs&);
  KernelPtr (*soft_cap)(const SoftCapArgs&);
  KernelPtr (*spread)(const SpreadArgs&);
  KernelPtr (*select)(const SelectArgs&);
};

// The matmuls of quantized weights, as compiled for one kind of integer dot product.
struct IntegerKernels {
  KernelPtr (*linear)(const LinearArgs&);
  KernelPtr (*grouped_linear)(const GroupedLinearArgs&);
};

// Those that this processor can run, the fastest first.
std::vector<const KernelSet*> supported_kernel_sets();
// The fastest that go with `kernels` on this processor. Its choices all give the same bits.
const IntegerKernels& integer_kernels(const KernelSet& kernels);

}  // namespace surefoot
