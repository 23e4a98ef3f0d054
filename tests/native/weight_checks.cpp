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

// Random FP8 or MXFP4, laid out and expanded one weight at a time.
class Scaled {
 public:
  Scaled(Shape shape, Format format, int group, int matrices)
      : view{nullptr, format.dtype, shape.outputs, shape.inputs, format.bits, group, matrices},
        values(matrices, Floats(shape.outputs, shape.inputs)),
        bytes_(size_t{kLineBytes} * matrices * view.panels() * view.lines()) {
    view.data = bytes_.data();
    for (int matrix = 0; matrix < matrices; ++matrix) {
      for (int output = 0; output < shape.outputs; ++output) fill_row(matrix, output);
    }
  }

  PackedWeight view;
  std::vector<Floats> values;

 private:
  void fill_row(int matrix, int output) {
    const bool fp8 = view.bits == 8;
    const int scale_bytes = view.scale_lines() * 4, strip_bytes = scale_bytes + kScaledStripInputs * view.bits / 8;
    char* const panel = view.panel(output / kPanelWidth, matrix);
    float scale = 0;
    for (int input = 0; input < view.inputs; ++input) {
      const auto write = [&](int place, uint32_t bits) {
        place += input / kScaledStripInputs * strip_bytes;
        panel[(place / 2 * kPanelWidth + output % kPanelWidth) * 2 + place % 2] |= static_cast<char>(bits);
      };
      const int place = input % kScaledStripInputs, group = place / view.scaled_group;
      if (place % view.scaled_group == 0) {
        const int exponent = -random_below(3) - (fp8 ? 14 : 7);
        scale = std::ldexp(fp8 ? 1 + random_below(999) / 999.0f : 1, exponent);
        for (int i = 0; fp8 && i < 4; ++i) write(4 * group + i, std::bit_cast<uint32_t>(scale) >> 8 * i);
        if (!fp8) write(group, 127 + exponent);
      }
      const int magnitude = random_below(fp8 ? 127 : 8), negative = random_below(2), steps = fp8 ? 8 : 2;
      const int exponent = magnitude / steps, mantissa = magnitude % steps + (exponent ? steps : 0);
      values[matrix][output][input] =
          std::ldexp(negative ? -scale : scale, std::max(exponent, 1) - (fp8 ? 10 : 2)) * mantissa;
      write(scale_bytes + place * view.bits / 8, (negative << (view.bits - 1) | magnitude) << place * view.bits % 8);
    }
  }

  std::vector<std::byte> bytes_;
};

// Through a stack, whose second matrix every row chooses, and through that matrix alone.
void check_scaled(const KernelSet& kernels, Format format, int group, Shape shape) {
  const Scaled stack(shape, format, group, 2);
  PackedWeight second = stack.view;
  second.data = stack.view.panel(0, 1);
  const auto linear = [&](Floats input, int threads) {
    Floats out(input.rows, shape.outputs, kNan);
    run(kernels.linear({input.view(), second, nullptr, out.view(), out.all_live()}), threads);
    return out;
  };
  Floats rows = random_floats(20, shape.inputs), grouped(rows.rows, shape.outputs, kNan);
  const Floats whole = linear(rows, 1);
  expect_close(whole, multiply(as_multiplied(rows, {format.dtype, 0}, kernels), stack.values[1], nullptr), 5e-7,
               format.describe(shape));
  expect_row_invariant(linear, rows, whole, format.describe(shape));
  Table<int32_t> chosen(rows.rows, 1, 1);
  run(kernels.grouped_gemm({rows.slices(1), stack.view, chosen.view(), grouped.slices(1), grouped.all_live()}), 2);
  expect_same_bits(grouped, whole, format.describe(shape));
}

}  // namespace

void check_linear(const KernelSet& kernels) {
  for (const Dtype dtype : {Dtype::kFloat32, Dtype::kBFloat16}) {
    check_scaled(kernels, {dtype, 8}, 128, {65, 257});
    check_scaled(kernels, {dtype, 8}, 32, {15, 33});
    check_scaled(kernels, {dtype, 4}, 32, {17, 385});
    check_scaled(kernels, {dtype, 4}, 32, {1, 1});
  }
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

// A pair has the bits of `linear` with its matrix.
void check_grouped_linear(const KernelSet& kernels) {
  constexpr int kRows = 11, kChoices = 2, kMatrices = 3;
  for (const Format format : kFormats) {
    for (const Shape shape : {Shape{8, 257}, Shape{65, 8}}) {
      Floats pairs = random_floats(kRows * kChoices, shape.inputs), expected(pairs.rows, shape.outputs, kNan);
      Table<int32_t> chosen(kRows, kChoices);
      for (int32_t& matrix : chosen.cells) matrix = random_below(kMatrices);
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
        run(kernels.grouped_gemm(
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
