#include "ops/moe.h"

#include <span>
#include <utility>

#include "ops/common/rowwise.h"
#include "simd/elementary.h"

namespace surefoot::SUREFOOT_ISA {
namespace {

class MoeTopk final : public Kernel {
 public:
  explicit MoeTopk(const MoeTopkArgs& args) : args_(args), experts_(args.logits.columns - args.always) {}

  int plan(int) override {
    rows_ = args_.live.read();
    return ceil_div(rows_, kTaskRows);
  }

  void run(int task, Scratch& scratch) const override {
    const int padded = round_up(args_.logits.columns, kLanes);
    float* scores = scratch.take<float>(padded);
    float* sort_keys = scratch.take<float>(padded);
    float* group_keys = scratch.take<float>(args_.groups);
    for (int row = task * kTaskRows; row < std::min(rows_, (task + 1) * kTaskRows); ++row) {
      score(args_.logits[row], scores, padded);
      for (int i = 0; i < experts_; ++i) sort_keys[i] = args_.bias ? scores[i] + args_.bias[i] : scores[i];
      if (args_.kept_groups < args_.groups) drop_groups(sort_keys, group_keys);
      choose(row, scores, sort_keys);
    }
  }

 private:
  static constexpr int kTaskRows = 16;

  // Ties go to the lowest index. Among NaN it is still an index, so that only that row's result is spoilt.
  static int best_of(const float* sort_keys, int count) {
    return static_cast<int>(std::max_element(sort_keys, sort_keys + count) - sort_keys);
  }

  void score(const float* logits, float* scores, int padded) const {
    std::fill(std::copy_n(logits, args_.logits.columns, scores), scores + padded, kMinusInfinity);
    if (args_.scoring_func == ScoringFunc::kSqrtSoftplus) {
      for (int i = 0; i < padded; i += kLanes) store(scores + i, softplus(load(scores + i)));
      for (float& x : std::span(scores, args_.logits.columns)) x = std::sqrt(x);
      return;
    }
    if (args_.scoring_func == ScoringFunc::kSigmoid) {
      for (int i = 0; i < padded; i += kLanes) store(scores + i, sigmoid(load(scores + i)));
      return;
    }
    const Vec peak = splat(max_of(scores, padded));
    Vec totals = splat(0);
    for (int i = 0; i < padded; i += kLanes) {
      store(scores + i, exp(load(scores + i) - peak));
      totals = totals + load(scores + i);
    }
    const Vec total = splat(sum_lanes(totals));
    for (int i = 0; i < padded; i += kLanes) store(scores + i, load(scores + i) / total);
  }

  void drop_groups(float* sort_keys, float* group_keys) const {
    const int size = experts_ / args_.groups;
    for (int group = 0; group < args_.groups; ++group) {
      float* members = sort_keys + group * size;
      float& best = members[best_of(members, size)];
      const float first = std::exchange(best, kMinusInfinity);
      group_keys[group] = args_.group_best == 1 ? first : first + members[best_of(members, size)];
      best = first;
    }
    for (int kept = 0; kept < args_.kept_groups; ++kept) group_keys[best_of(group_keys, args_.groups)] = kMinusInfinity;
    for (int group = 0; group < args_.groups; ++group) {
      if (group_keys[group] != kMinusInfinity) std::fill_n(sort_keys + group * size, size, kMinusInfinity);
    }
  }

  void choose(int row, const float* scores, float* sort_keys) const {
    float* weights = args_.weights[row];
    const int free_choices = args_.chosen.columns - args_.always;
    float total = 0;
    for (int i = 0; i < args_.chosen.columns; ++i) {
      int32_t& expert = args_.chosen[row][i];
      if (!args_.preset) expert = i < free_choices ? best_of(sort_keys, experts_) : experts_ + i - free_choices;
      sort_keys[checked("the preset expert", expert, args_.logits.columns)] = kMinusInfinity;
      total += weights[i] = scores[expert];
    }
    const float divisor = args_.renormalize ? total + 1e-20f : 1;
    for (int i = 0; i < args_.chosen.columns; ++i) weights[i] = weights[i] / divisor * args_.scale;
    if (!args_.expert_scales) return;
    for (int i = 0; i < args_.chosen.columns; ++i) weights[i] *= args_.expert_scales[args_.chosen[row][i]];
  }

  const MoeTopkArgs args_;
  const int experts_;  // To choose from.
  int rows_ = 0;
};

void moe_sum_row(const MoeSumArgs& args, int row) {
  const int width = args.out.columns;
  for (int i = 0; i < width; i += kLanes) {
    Vec sum = args.shared.data ? load(args.shared[row] + i, width - i) : splat(0);
    for (int part = 0; part < args.parts.count; ++part) {
      sum = fma(splat(args.weights[row][part]), load(args.parts.at(row, part) + i, width - i), sum);
    }
    store(args.out[row] + i, sum, width - i);
  }
}

}  // namespace

KernelPtr make_moe_topk(const MoeTopkArgs& args) { return std::make_unique<MoeTopk>(args); }

KernelPtr make_moe_sum(const MoeSumArgs& args) {
  return rowwise<moe_sum_row>(args, args.out.columns * args.parts.count);
}

}  // namespace surefoot::SUREFOOT_ISA
