// The kernels around a mixture of experts. The grouped matmul is in weight_checks.cpp.
#include <cmath>
#include <numeric>

#include "harness.h"

namespace surefoot::check {
namespace {

constexpr int kRows = 20;

struct Router {
  int experts;
  int choices;
  bool sigmoid;  // It is then also biased and renormalized, and ranks a group by its best two.
  int groups;
  int kept_groups;
};

constexpr Router kRouters[] = {{1, 1, false, 1, 1}, {37, 5, false, 1, 1}, {20, 3, false, 4, 2}, {48, 4, true, 3, 2}};
constexpr float kRouteScale = 1.5f;

std::vector<int> best_first(const std::vector<double>& ranks) {
  std::vector<int> order(ranks.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return ranks[a] > ranks[b]; });
  return order;
}

// Writes the experts, and then their weights.
void route_plainly(const Router& router, const float* logits, const float* bias, double* out) {
  const int size = router.experts / router.groups;
  double total = 0;
  for (int i = 0; i < router.experts; ++i) total += std::exp(logits[i]);
  std::vector<double> scores, ranks, group_ranks;
  for (int i = 0; i < router.experts; ++i) {
    scores.push_back(router.sigmoid ? sigmoid(logits[i]) : std::exp(logits[i]) / total);
    ranks.push_back(scores[i] + (bias ? bias[i] : 0));
  }
  for (int group = 0; group < router.groups; ++group) {
    std::vector<double> members(ranks.begin() + group * size, ranks.begin() + (group + 1) * size);
    std::sort(members.rbegin(), members.rend());
    group_ranks.push_back(members[0] + (router.sigmoid ? members[1] : 0));
  }
  const std::vector<int> groups = best_first(group_ranks);
  for (int i = router.kept_groups; i < router.groups; ++i) std::fill_n(&ranks[groups[i] * size], size, -HUGE_VAL);
  const std::vector<int> best = best_first(ranks);
  double chosen_total = 0;
  for (int i = 0; i < router.choices; ++i) chosen_total += scores[best[i]];
  for (int i = 0; i < router.choices; ++i) {
    out[i] = best[i];
    out[router.choices + i] = scores[best[i]] / (router.sigmoid ? chosen_total : 1) * kRouteScale;
  }
}

}  // namespace

void check_gate(const KernelSet& kernels) {
  for (const auto& [width, columns] : {std::pair{1, 1}, {33, 1}, {33, 33}, {64, 64}}) {
    for (bool silu : {false, true}) {
      Floats values = random_floats(kRows, width), gates = random_floats(kRows, columns, silu ? 4 : 200);
      Table<double> expected(kRows, width);
      for (int row = 0; row < kRows; ++row) {
        for (int i = 0; i < width; ++i) {
          const double gate = gates[row][i % columns];
          expected[row][i] = values[row][i] * sigmoid(gate) * (silu ? gate : 1);
        }
      }
      run(kernels.gate({values.view(), gates.view(), silu ? GateArgs::kSilu : GateArgs::kSigmoid, values.all_live()}),
          2);
      expect_close(values, expected, 1e-6, describe(Dtype::kFloat32, {width, columns, silu}));
    }
  }
}

void check_route(const KernelSet& kernels) {
  for (const Router& router : kRouters) {
    Floats rows = random_floats(kRows, router.experts, 4), biases = random_floats(1, router.experts);
    std::fill_n(rows[0], router.experts, 0.0f);  // Ties.
    const float* bias = router.sigmoid ? biases[0] : nullptr;
    const auto moe_topk = [&](Floats logits, int threads) {
      Table<int32_t> chosen(logits.rows, router.choices);
      Floats weights(logits.rows, router.choices, kNan), both(logits.rows, 2 * router.choices);
      run(kernels.moe_topk({logits.view(), bias, router.sigmoid ? ScoringFunc::kSigmoid : ScoringFunc::kSoftmax,
                            router.groups, router.kept_groups, 1 + router.sigmoid, router.sigmoid, kRouteScale,
                            chosen.view(), weights.view(), logits.all_live()}),
          threads);
      for (int row = 0; row < both.rows; ++row) {
        std::copy_n(weights[row], router.choices, std::copy_n(chosen[row], router.choices, both[row]));
      }
      return both;
    };
    Table<double> expected(kRows, 2 * router.choices);
    for (int row = 0; row < kRows; ++row) route_plainly(router, rows[row], bias, expected[row]);
    const Floats whole = moe_topk(rows, 1);
    expect_close(whole, expected, 1e-6, describe(Dtype::kFloat32, {router.experts}));
    expect_row_invariant(moe_topk, rows, whole, describe(Dtype::kFloat32, {router.experts}));
  }
}

void check_mix(const KernelSet& kernels) {
  constexpr int kParts = 3;
  for (int width : {1, 16, 33}) {
    Floats parts = random_floats(kRows, kParts * width), weights = random_floats(kRows, kParts);
    Floats shared = random_floats(kRows, width), out(kRows, width, kNan);
    const bool has_shared = width % 2;
    run(kernels.moe_sum({parts.slices(kParts), weights.view(), has_shared ? shared.view() : Matrix<float>{}, out.view(),
                         out.all_live()}),
        2);
    Table<double> expected(kRows, width);
    for (int row = 0; row < kRows; ++row) {
      if (has_shared) std::copy_n(shared[row], width, expected[row]);
      for (int i = 0; i < parts.columns; ++i) expected[row][i % width] += parts[row][i] * weights[row][i / width];
    }
    expect_close(out, expected, 1e-6, describe(Dtype::kFloat32, {width}));
  }
}

}  // namespace surefoot::check
