// The kernels that make each row from that row alone.
#pragma once

#include <cmath>

#include "kernels/model_args.h"
#include "runtime/kernel.h"
#include "simd/vec.h"

namespace surefoot::SUREFOOT_ISA {

template <class Args, void (*ComputeRow)(const Args&, int)>
class Rowwise final : public Kernel {
 public:
  Rowwise(const Args& args, int width) : args_(args), task_rows_(ceil_div(kTaskElements, width)) {}

  int plan(int) override {
    rows_ = args_.live.read();
    tasks_ = ceil_div(rows_, task_rows_);
    return tasks_;
  }

  void run(int task, Scratch&) const override {
    const Range rows = share(rows_, tasks_, task);
    for (int row = rows.begin; row < rows.end; ++row) ComputeRow(args_, row);
  }

 private:
  // Less work than this is done sooner than it is handed to another thread.
  static constexpr int kTaskElements = 8192;

  const Args args_;
  const int task_rows_;
  int rows_ = 0;
  int tasks_ = 0;
};

template <class Element>
void embed_row(const EmbedArgs& args, int row) {
  const int token = checked("the token id", args.token_ids[row], args.table.outputs);
  const int lane = token % kPanelWidth;
  const auto* panel = static_cast<const Element*>(args.table.data) +
                      ptrdiff_t{token / kPanelWidth} * args.table.lines * (kLineBytes / sizeof(Element));
  for (int i = 0; i < args.table.inputs; ++i) {
    const bool paired = std::is_same_v<Element, BFloat16>;
    args.out[row][i] = widen(panel[paired ? (i / 2 * kPanelWidth + lane) * 2 + i % 2 : i * kPanelWidth + lane]);
  }
}

inline void add_norm_row(const AddNormArgs& args, int row) {
  const int width = args.out.columns;
  float* residual = args.residual[row];
  Vec squares = splat(0);
  for (int i = 0; i < width; i += kLanes) {
    Vec sum = load(residual + i, width - i);
    if (args.hidden.data) sum = sum + load(args.hidden[row] + i, width - i);
    store(residual + i, sum, width - i);
    squares = fma(sum, sum, squares);
  }
  const Vec scale = splat(1.0f / std::sqrt(sum_lanes(squares) / static_cast<float>(width) + args.epsilon));
  for (int i = 0; i < width; i += kLanes) {
    store(args.out[row] + i, load(residual + i, width - i) * scale * load(args.weight + i, width - i), width - i);
  }
}

inline void gated_silu_row(const GatedSiluArgs& args, int row) {
  const int width = args.out.columns;
  for (int i = 0; i < width; i += kLanes) {
    const Vec gate = load(args.gate_up[row] + i, width - i);
    const Vec up = load(args.gate_up[row] + width + i, width - i);
    store(args.out[row] + i, gate / (splat(1) + exp(splat(0) - gate)) * up, width - i);
  }
}

inline void gather_row(const GatherArgs& args, int row) {
  std::copy_n(args.source.at("the gathered row", args.indices[row]), args.out.columns, args.out[row]);
}

inline void rotate_halves(float* head, const float* cosines, int half) {
  for (int i = 0; i < half; i += kLanes) {
    const int count = half - i;
    const Vec cosine = load(cosines + i, count), sine = load(cosines + half + i, count);
    const Vec first = load(head + i, count), second = load(head + half + i, count);
    store(head + i, first * cosine - second * sine, count);
    store(head + half + i, second * cosine + first * sine, count);
  }
}

template <class Element>
void rope_cache_row(const RopeCacheArgs& args, int row) {
  const PagedCache cache = args.cache;
  const int dim = cache.head_dim;
  float* values = args.qkv[row] + args.qkv.columns - cache.heads * dim;
  const float* keys = values - cache.heads * dim;
  const float* cosines = args.rope_table.at("the position", args.positions[row]);
  for (float* head = args.qkv[row]; head < values; head += dim) rotate_halves(head, cosines, dim / 2);

  if (args.slots[row] < 0) return;
  const int block = checked("the cache block", args.slots[row] / cache.block_size, cache.blocks);
  const int token = args.slots[row] % cache.block_size;
  for (int head = 0; head < cache.heads; ++head) {
    Element* key = static_cast<Element*>(cache.keys) + cache.key_offset(block, head, token);
    Element* value = static_cast<Element*>(cache.values) + cache.value_offset(block, head, token);
    for (int i = 0; i < dim; ++i) key[i * cache.block_size] = narrow<Element>(keys[head * dim + i]);
    for (int i = 0; i < dim; ++i) value[i] = narrow<Element>(values[head * dim + i]);
  }
}

inline KernelPtr make_embed(const EmbedArgs& args) {
  return with_element_type(args.table.dtype, [&]<class Element>(Element) -> KernelPtr {
    return std::make_unique<Rowwise<EmbedArgs, embed_row<Element>>>(args, args.out.columns);
  });
}

inline KernelPtr make_add_norm(const AddNormArgs& args) {
  return std::make_unique<Rowwise<AddNormArgs, add_norm_row>>(args, args.out.columns);
}

inline KernelPtr make_gated_silu(const GatedSiluArgs& args) {
  return std::make_unique<Rowwise<GatedSiluArgs, gated_silu_row>>(args, args.gate_up.columns);
}

inline KernelPtr make_gather(const GatherArgs& args) {
  return std::make_unique<Rowwise<GatherArgs, gather_row>>(args, args.out.columns);
}

inline KernelPtr make_rope_cache(const RopeCacheArgs& args) {
  return with_element_type(args.cache.dtype, [&]<class Element>(Element) -> KernelPtr {
    return std::make_unique<Rowwise<RopeCacheArgs, rope_cache_row<Element>>>(args, args.qkv.columns);
  });
}

}  // namespace surefoot::SUREFOOT_ISA
