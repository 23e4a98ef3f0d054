// The vector arithmetic of block drafters.
#include <cmath>

#include "harness.h"

namespace surefoot::check {

constexpr int kRows = 20;

void check_head_norm(const KernelSet& kernels) {
  constexpr float kEpsilon = 0.01f;
  for (int dim : {8, 24, 64}) {
    const Floats rows = random_floats(kRows, 3 * dim), weight = random_floats(1, dim);
    const auto head_rms_norm = [&](Floats heads, int threads) {
      run(kernels.head_rms_norm({heads.view(), weight[0], dim, kEpsilon, heads.all_live()}), threads);
      return heads;
    };
    Table<double> expected(kRows, 3 * dim);
    for (int cell = 0; cell < kRows * 3 * dim; ++cell) {
      double squares = 0;
      for (int i = 0; i < dim; ++i) squares += std::pow(rows.cells[cell - cell % dim + i], 2);
      expected.cells[cell] = rows.cells[cell] / std::sqrt(squares / dim + kEpsilon) * weight[0][cell % dim];
    }
    const Floats whole = head_rms_norm(rows, 1);
    expect_close(whole, expected, 1e-6, describe(Dtype::kFloat32, {dim}));
    expect_row_invariant(head_rms_norm, rows, whole, describe(Dtype::kFloat32, {dim}));
  }
}

void check_block_conv(const KernelSet& kernels) {
  constexpr int kTaps = 3, kGroups = 3, kBlockRows = 5;
  for (int group_size : {1, 16, 21}) {
    const int width = kGroups * group_size;
    Floats input = random_floats(kRows, width), dynamic = random_floats(kRows, kTaps * kGroups);
    Floats base = random_floats(kTaps, width), out(kRows, width, kNan);
    run(kernels.draft_block_conv({input.view(), dynamic.view(), base.view(), kBlockRows, out.view(), out.all_live()}),
        2);
    Table<double> expected(kRows, width);
    for (int row = 0; row < kRows; ++row) {
      for (int tap = 0; tap < kTaps && tap <= row % kBlockRows; ++tap) {
        for (int i = 0; i < width; ++i) {
          expected[row][i] += (base[tap][i] + dynamic[row][tap * kGroups + i / group_size]) * input[row - tap][i];
        }
      }
    }
    expect_close(out, expected, 1e-6, describe(Dtype::kFloat32, {group_size}));
  }
}

void check_soft_cap(const KernelSet& kernels) {
  constexpr float kMultiplier = 0.5f, kCap = 3;
  for (float scale : {4, 2000}) {
    Floats logits = random_floats(kRows, 33, scale);
    Table<double> expected(kRows, 33);
    for (int i = 0; i < kRows * 33; ++i) expected.cells[i] = kCap * std::tanh(logits.cells[i] * kMultiplier / kCap);
    run(kernels.soft_cap({logits.view(), kMultiplier, kCap, logits.all_live()}), 2);
    expect_close(logits, expected, 2e-6, describe(Dtype::kFloat32, {static_cast<int>(scale)}));
  }
}

}  // namespace surefoot::check
