// The kernels that read packed weights.
#include <cmath>
#include <numeric>
#include <span>

#include "harness.h"

namespace surefoot::check {
namespace {

struct Shape {
  int outputs;
  int inputs;
};

// Inputs end on both sides of a vector and of a chunk, and outputs on both sides of a panel and of a group of panels.
constexpr Shape kShapes[] = {{1, 1}, {15, 7}, {17, 33}, {64, 128}, {150, 257}, {65, 2051}};

struct Format {
  Dtype dtype;
  int bits;

  std::string describe(Shape shape) const { return check::describe(dtype, {bits, shape.outputs, shape.inputs}); }
};

constexpr Format kFormats[] = {
    {Dtype::kFloat32, 0}, {Dtype::kBFloat16, 0}, {Dtype::kFloat16, 0}, {Dtype::kBFloat16, 8}, {Dtype::kFloat32, 4}};

class Packed {
 public:
  Packed(const KernelSet& kernels, const Floats& matrix, Format format)
      : Packed(kernels, std::span(&matrix, 1), format) {}

  Packed(const KernelSet& kernels, std::span<const Floats> stack, Format format)
      : view{nullptr, format.dtype, stack[0].rows, stack[0].columns, format.bits},
        bytes_(stack.size() * kLineBytes * view.panels() * view.lines()) {
    view.data = bytes_.data();
    view.matrices = static_cast<int>(stack.size());
    for (int matrix = 0; matrix < view.matrices; ++matrix) {
      const std::vector<float>& cells = stack[matrix].cells;
      Elements source(format.dtype, cells.size(), 0);
      for (size_t i = 0; i < cells.size(); ++i) source.set(i, cells[i]);
      run(kernels.pack({source.data(), format.dtype, view, matrix}), 2);
    }
  }

  Floats embed(const KernelSet& kernels, std::vector<int32_t> token_ids, int threads) const {
    Floats out(static_cast<int>(token_ids.size()), view.inputs, kNan);
    run(kernels.embed({column(token_ids), view, out.view(), out.all_live()}), threads);
    return out;
  }

  Floats values(const KernelSet& kernels) const {
    std::vector<int32_t> outputs(view.outputs);
    std::iota(outputs.begin(), outputs.end(), 0);
    return embed(kernels, outputs, 1);
  }

  PackedWeight view;

 private:
  std::vector<std::byte> bytes_;
};

Floats as_multiplied(Floats rows, Format format, const KernelSet& kernels) {
  if (!format.bits) {
    if (kernels.name != std::string("avx512_bf16") || format.dtype != Dtype::kBFloat16) return rows;
    for (float& input : rows.cells) input = rounded(input, format.dtype);
    return rows;
  }
  for (int row = 0; row < rows.rows; ++row) {
    for (int first = 0; first < rows.columns; first += kGroupInputs) {
      const std::span<float> group(rows[row] + first, std::min(kGroupInputs, rows.columns - first));
      float peak = 0;
      for (const float input : group) peak = std::max(peak, std::abs(input));
      for (float& input : group) input = std::nearbyint(input * (127 / peak)) * (peak / 127);
    }
  }
  return rows;
}

Table<double> multiply(const Floats& rows, const Floats& matrix, const float* bias) {
  Table<double> products(rows.rows, matrix.rows);
  for (int row = 0; row < rows.rows; ++row) {
    if (bias) std::copy_n(bias, matrix.rows, products[row]);
    for (int i = 0; i < matrix.columns; ++i) {
      const double input = rows[row][i];
      for (int output = 0; output < matrix.rows; ++output) products[row][output] += input * matrix[output][i];
    }
  }
  return products;
}

}  // namespace

void check_linear(const KernelSet& kernels) {
  for (const Format format : kFormats) {
    for (const Shape shape : kShapes) {
      const Floats matrix = random_floats(shape.outputs, shape.inputs, 1 / std::sqrt(shape.inputs), format.dtype);
      const Floats rows = random_floats(20, shape.inputs), biases = random_floats(1, shape.outputs);
      const float* bias = shape.outputs % 2 ? biases[0] : nullptr;
      const Packed weight(kernels, matrix, format);
      const auto linear = [&](Floats input, int threads) {
        Floats out(input.rows, shape.outputs, kNan);
        run(kernels.linear({input.view(), weight.view, bias, out.view(), out.all_live()}), threads);
        return out;
      };
      const Floats whole = linear(rows, 1);
      // Quantized inputs and the product of their scales are rounded once more.
      const double tolerance = 1e-7 * (std::sqrt(shape.inputs) + (format.bits ? 2 : 0));
      expect_close(whole, multiply(as_multiplied(rows, format, kernels), weight.values(kernels), bias), tolerance,
                   format.describe(shape));
      expect_row_invariant(linear, rows, whole, format.describe(shape));
    }
  }
}

// A pair has the bits of `linear` with its matrix, and one that chose none is left as it was.
void check_grouped_linear(const KernelSet& kernels) {
  constexpr int kRows = 11, kChoices = 2, kMatrices = 3;
  for (const Format format : kFormats) {
    for (const Shape shape : {Shape{8, 257}, Shape{65, 8}}) {
      Floats pairs = random_floats(kRows * kChoices, shape.inputs), expected(pairs.rows, shape.outputs, kNan);
      Table<int32_t> chosen(kRows, kChoices);
      for (int32_t& matrix : chosen.cells) matrix = random_below(kMatrices + 1) - 1;
      std::vector<Floats> matrices;
      for (int matrix = 0; matrix < kMatrices; ++matrix) {
        matrices.push_back(random_floats(shape.outputs, shape.inputs, 1, format.dtype));
        const Packed weight(kernels, matrices.back(), format);
        Floats products(pairs.rows, shape.outputs);
        run(kernels.linear({pairs.view(), weight.view, nullptr, products.view(), products.all_live()}), 1);
        for (int pair = 0; pair < pairs.rows; ++pair) {
          if (chosen.cells[pair] == matrix) std::copy_n(products[pair], shape.outputs, expected[pair]);
        }
      }
      const Packed stack(kernels, matrices, format);
      Floats rows(kRows, kChoices * shape.inputs);
      rows.cells = pairs.cells;
      for (int threads : kThreadCounts) {
        Floats out(kRows, kChoices * shape.outputs, kNan);
        run(kernels.grouped_linear(
                {rows.slices(kChoices), stack.view, chosen.view(), out.slices(kChoices), out.all_live()}),
            threads);
        expect_same_bits(out, expected, format.describe(shape));
      }
    }
  }
}

// Also checks the packing, and that quantized weights are near the true ones and the same on every instruction set.
void check_embed(const KernelSet& kernels) {
  const KernelSet& portable = *supported_kernel_sets().back();
  for (const Format format : kFormats) {
    for (const Shape shape : kShapes) {
      const Floats matrix = random_floats(shape.outputs, shape.inputs, 1, format.dtype);
      const Floats expected = format.bits ? Packed(portable, matrix, format).values(portable) : matrix;
      if (format.bits) {
        Table<double> exact(matrix.rows, matrix.columns);
        exact.cells.assign(matrix.cells.begin(), matrix.cells.end());
        // The levels are shorter at one end, so a weight there may be more than a step off.
        expect_close(expected, exact, 3.0 / (1 << format.bits), format.describe(shape));
      }
      const Packed table(kernels, matrix, format);
      for (int threads : kThreadCounts) {
        const std::vector<int32_t> token_ids = random_permutation(shape.outputs);
        expect_same_bits(table.embed(kernels, token_ids, threads), expected.pick(token_ids), format.describe(shape));
      }
    }
  }
}

}  // namespace surefoot::check
