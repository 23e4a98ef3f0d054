// The vector kernels that only block drafters call.
#pragma once

#include "ops/common/rowwise.h"
#include "ops/common/top_k.h"
#include "ops/spec_decode.h"

namespace surefoot::SUREFOOT_ISA {

// Rows before the block's first count as zero, so nothing carries over between requests.
inline void draft_block_conv_row(const DraftBlockConvArgs& args, int row) {
  const int groups = args.dynamic.columns / args.base.rows;
  const int group_size = args.out.columns / groups;
  const int taps = std::min(args.base.rows, row % args.draft_block + 1);
  for (int group = 0; group < groups; ++group) {
    const int end = (group + 1) * group_size;
    for (int i = group * group_size; i < end; i += kLanes) {
      Vec sum = splat(0);
      for (int tap = 0; tap < taps; ++tap) {
        const Vec weight = load(args.base[tap] + i, end - i) + splat(args.dynamic[row][tap * groups + group]);
        sum = fma(weight, load(args.input[row - tap] + i, end - i), sum);
      }
      store(args.out[row] + i, sum, end - i);
    }
  }
}

inline void soft_cap_row(const SoftCapArgs& args, int row) {
  const int width = args.logits.columns;
  for (int i = 0; i < width; i += kLanes) {
    Vec logits = load(args.logits[row] + i, width - i) * splat(args.multiplier);
    if (args.cap > 0) logits = soft_bound(logits, args.cap);
    store(args.logits[row] + i, logits, width - i);
  }
}

inline void scatter_logits_row(const ScatterLogitsArgs& args, int row) {
  std::fill_n(args.out[row], args.out.columns, kExcluded);
  for (int i = 0; i < args.token_ids.size; ++i) {
    args.out[row][checked("the token id", args.token_ids[i], args.out.columns)] = args.logits[row][i];
  }
}

template <class Element>
class SelectCandidates final : public Kernel {
 public:
  explicit SelectCandidates(const SelectCandidatesArgs& args) : args_(args) {}

  int plan(int) override { return args_.live.read(); }

  void run(int row, Scratch& scratch) const override {
    const int rank = args_.projected.columns;
    const int previous = checked("the token id", args_.previous[row], args_.predecessors.outputs);
    float* query = scratch.take<float>(rank);
    float* successor = scratch.take<float>(rank);
    args_.predecessors.read_row<Element>(previous, query);
    for (int i = 0; i < rank; ++i) query[i] *= args_.projected[row][i];
    float* logits = args_.logits[row];
    const std::span<Candidate> candidates = top_k_of(logits, args_.logits.columns, args_.top_k, scratch);
    std::fill_n(logits, args_.logits.columns, kExcluded);
    for (const Candidate& candidate : candidates) {
      float pair_score = 0;
      args_.successors.read_row<Element>(candidate.token, successor);
      for (int i = 0; i < rank; ++i) pair_score += query[i] * successor[i];
      logits[candidate.token] = candidate.score + pair_score;
    }
  }

 private:
  const SelectCandidatesArgs args_;
};

inline KernelPtr make_draft_block_conv(const DraftBlockConvArgs& args) {
  return std::make_unique<Rowwise<DraftBlockConvArgs, draft_block_conv_row>>(args, args.out.columns);
}

inline KernelPtr make_soft_cap(const SoftCapArgs& args) {
  return std::make_unique<Rowwise<SoftCapArgs, soft_cap_row>>(args, args.logits.columns);
}

inline KernelPtr make_scatter_logits(const ScatterLogitsArgs& args) {
  return std::make_unique<Rowwise<ScatterLogitsArgs, scatter_logits_row>>(args, args.out.columns);
}

inline KernelPtr make_select_candidates(const SelectCandidatesArgs& args) {
  return with_element_type(args.successors.dtype, [&]<class Element>(Element) -> KernelPtr {
    return std::make_unique<SelectCandidates<Element>>(args);
  });
}

}  // namespace surefoot::SUREFOOT_ISA
