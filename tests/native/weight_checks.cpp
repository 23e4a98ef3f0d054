// The kernels that read packed weights.
#include <cmath>

#include "harness.h"

namespace surefoot::check {
namespace {

struct Shape {
  int outputs;
  int inputs;
};

// Inputs end on both sides of a vector and of a chunk, and outputs on both sides of a panel and of a group of panels.
constexpr Shape kShapes[] = {{1, 1}, {15, 7}, {17, 33}, {64, 128}, {150, 257}, {65, 2051}};

class Packed {
 public:
  Packed(const Floats& matrix, Dtype dtype)
      : line_inputs_(dtype == Dtype::kFloat32 ? 1 : 2),
        lines_(ceil_div(matrix.columns, line_inputs_)),
        elements_(dtype, round_up(matrix.rows, kPanelWidth * kPanelMultiple) * lines_ * line_inputs_, 0),
        view{elements_.data(), dtype, matrix.rows, matrix.columns, lines_} {
    for (int output = 0; output < matrix.rows; ++output) {
      for (int input = 0; input < matrix.columns; ++input) {
        const int line = output / kPanelWidth * lines_ + input / line_inputs_;
        const int lane = output % kPanelWidth, half = input % line_inputs_;
        const int within = dtype == Dtype::kBFloat16 ? lane * 2 + half : half * kPanelWidth + lane;
        elements_.set(line * kPanelWidth * line_inputs_ + within, matrix[output][input]);
      }
    }
  }

 private:
  const int line_inputs_;
  const int lines_;
  Elements elements_;

 public:
  const PackedWeight view;
};

Table<double> multiply(const Floats& rows, Dtype rows_dtype, const Floats& matrix, const float* bias) {
  Table<double> products(rows.rows, matrix.rows);
  for (int row = 0; row < rows.rows; ++row) {
    if (bias) std::copy_n(bias, matrix.rows, products[row]);
    for (int i = 0; i < matrix.columns; ++i) {
      const double input = rounded(rows[row][i], rows_dtype);
      for (int output = 0; output < matrix.rows; ++output) products[row][output] += input * matrix[output][i];
    }
  }
  return products;
}

}  // namespace

void check_linear(const KernelSet& kernels) {
  for (Dtype dtype : kDtypes) {
    for (const Shape shape : kShapes) {
      const Floats matrix = random_floats(shape.outputs, shape.inputs, 1 / std::sqrt(shape.inputs), dtype);
      const Floats rows = random_floats(20, shape.inputs), biases = random_floats(1, shape.outputs);
      const float* bias = shape.outputs % 2 ? biases[0] : nullptr;
      const Packed weight(matrix, dtype);
      const auto linear = [&](Floats input, int threads) {
        Floats out(input.rows, shape.outputs, kNan);
        run(kernels.linear({input.view(), weight.view, bias, out.view(), out.all_live()}), threads);
        return out;
      };
      const bool rounds_inputs = kernels.name == std::string("avx512_bf16") && dtype == Dtype::kBFloat16;
      const Floats whole = linear(rows, 1);
      const std::string what = describe(dtype, {shape.outputs, shape.inputs});
      expect_close(whole, multiply(rows, rounds_inputs ? dtype : Dtype::kFloat32, matrix, bias),
                   1e-7 * std::sqrt(shape.inputs), what);
      expect_row_invariant(linear, rows, whole, what);
    }
  }
}

void check_embed(const KernelSet& kernels) {
  for (Dtype dtype : kDtypes) {
    for (const Shape shape : kShapes) {
      const Floats matrix = random_floats(shape.outputs, shape.inputs, 1, dtype);
      const Packed table(matrix, dtype);
      for (int threads : kThreadCounts) {
        std::vector<int32_t> token_ids = random_permutation(shape.outputs);
        Floats out(shape.outputs, shape.inputs, kNan);
        run(kernels.embed({column(token_ids), table.view, out.view(), out.all_live()}), threads);
        expect_same_bits(out, matrix.pick(token_ids), describe(dtype, {shape.outputs, shape.inputs}));
      }
    }
  }
}

}  // namespace surefoot::check
