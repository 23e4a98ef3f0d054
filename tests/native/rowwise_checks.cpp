// The kernels that read activations alone.
#include <cmath>

#include "harness.h"

namespace surefoot::check {
namespace {

constexpr int kWidths[] = {1, 15, 16, 33, 1031};
constexpr int kRows = 20;

Matrix<float> half(Floats& floats, int index) {
  return {floats[0] + index * floats.columns / 2, floats.rows, floats.columns / 2, floats.columns};
}

}  // namespace

void check_add_norm(const KernelSet& kernels) {
  constexpr float kEpsilon = 0.01f;
  for (int width : kWidths) {
    for (bool adds : {false, true}) {
      const Floats rows = random_floats(kRows, 2 * width), weight = random_floats(1, width);
      // Takes hidden beside residual, and returns the norm beside the new residual.
      const auto fused_add_rms_norm = [&](Floats input, int threads) {
        Floats out = input;
        const Matrix<float> hidden = adds ? half(input, 0) : Matrix<float>{};
        run(kernels.fused_add_rms_norm({hidden, half(out, 1), weight[0], kEpsilon, half(out, 0), out.all_live()}),
            threads);
        return out;
      };
      Table<double> expected(kRows, 2 * width);
      for (int row = 0; row < kRows; ++row) {
        double* sums = expected[row] + width;
        double squares = 0;
        for (int i = 0; i < width; ++i) {
          sums[i] = rows[row][width + i] + (adds ? rows[row][i] : 0);
          squares += sums[i] * sums[i];
        }
        for (int i = 0; i < width; ++i)
          expected[row][i] = sums[i] / std::sqrt(squares / width + kEpsilon) * weight[0][i];
      }
      const Floats whole = fused_add_rms_norm(rows, 1);
      expect_close(whole, expected, 5e-7, describe(Dtype::kFloat32, {width}));
      expect_row_invariant(fused_add_rms_norm, rows, whole, describe(Dtype::kFloat32, {width}));
    }
  }
}

void check_gated_silu(const KernelSet& kernels) {
  for (int width : kWidths) {
    // The larger gates overflow a plain exponential.
    for (float scale : {4, 200}) {
      const Floats rows = random_floats(kRows, 2 * width, scale);
      const auto silu_and_mul = [&](Floats gate_up, int threads) {
        Floats out(gate_up.rows, width, kNan);
        run(kernels.silu_and_mul({gate_up.view(), {}, out.view(), out.all_live()}), threads);
        return out;
      };
      Table<double> expected(kRows, width);
      for (int row = 0; row < kRows; ++row) {
        for (int i = 0; i < width; ++i) {
          const double gate = rows[row][i];
          expected[row][i] = gate / (1 + std::exp(-gate)) * rows[row][width + i];
        }
      }
      const Floats whole = silu_and_mul(rows, 1);
      expect_close(whole, expected, 5e-7, describe(Dtype::kFloat32, {width}));
      expect_row_invariant(silu_and_mul, rows, whole, describe(Dtype::kFloat32, {width}));
    }
  }
}

void check_gather(const KernelSet& kernels) {
  for (int width : kWidths) {
    for (int threads : kThreadCounts) {
      Floats source = random_floats(kRows, width), out(101, width, kNan);
      std::vector<int32_t> indices = random_indices(out.rows, kRows);
      run(kernels.gather({source.view(), column(indices), out.view(), out.all_live()}), threads);
      expect_same_bits(out, source.pick(indices), describe(Dtype::kFloat32, {width}));
    }
  }
}

}  // namespace surefoot::check
