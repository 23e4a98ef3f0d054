// The kernels of a residual that is several streams.
#include <cmath>

#include "harness.h"

namespace surefoot::check {
namespace {

constexpr int kRows = 3, kStreams = 3, kWidth = 21, kWeights = kStreams * (2 + kStreams);

}  // namespace

void check_weigh_streams(const KernelSet& kernels) {
  Floats streams = random_floats(kRows, kStreams * kWidth), probe = random_floats(1, kWidth),
         out(kRows, kStreams, kNan);
  Table<double> expected(kRows, kStreams);
  for (int row = 0; row < kRows; ++row) {
    double total = 0;
    for (int stream = 0; stream < kStreams; ++stream) {
      double product = 0, squares = 0;
      for (int i = 0; i < kWidth; ++i) {
        const double value = streams[row][stream * kWidth + i];
        product += value * probe[0][i];
        squares += value * value;
      }
      total += expected[row][stream] = std::exp(product / std::sqrt(squares / kWidth));
    }
    for (int stream = 0; stream < kStreams; ++stream) expected[row][stream] /= total;
  }
  run(kernels.weigh_residuals({streams.slices(kStreams), probe[0], 0, out.view(), out.all_live()}), 2);
  expect_close(out, expected, 2e-6, "the weights");
}

// The mix is balanced, so the streams' sum gains just what is written.
void check_hyper_connection(const KernelSet& kernels) {
  Floats streams = random_floats(kRows, kStreams * kWidth), hidden = random_floats(kRows, kWidth), sums(kRows, kWidth);
  Floats weights = random_floats(kRows, kWeights), terms = random_floats(2, kWeights);
  run(kernels.hyper_gates({streams.slices(kStreams), terms[0], terms[1], 0, 0, 60, weights.view(), weights.all_live()}),
      2);
  Table<double> expected(kRows, kWidth);
  for (int row = 0; row < kRows; ++row) {
    for (int i = 0; i < kStreams * kWidth; ++i) {
      expected[row][i % kWidth] += streams[row][i] + weights[row][kStreams + i / kWidth] * hidden[row][i % kWidth];
    }
  }
  run(kernels.hyper_write({hidden.view(), weights.view(), streams.slices(kStreams), weights.all_live()}), 2);
  for (int row = 0; row < kRows; ++row) {
    for (int i = 0; i < kStreams * kWidth; ++i) sums[row][i % kWidth] += streams[row][i];
  }
  expect_close(sums, expected, 1e-5, "the sum of the streams");
}

}  // namespace surefoot::check
