// How the matmul reads weights that are floats. See PackedWeight for the layouts.
#pragma once

#include "gemm/k_block.h"

namespace surefoot::SUREFOOT_ISA {

// A step is one line, and `LineFormat::multiply_line` adds that line of each of a tile's panels.
template <class LineFormat>
struct LineByLine : LineFormat {
  using PackedRow = float;
  static constexpr int kStepLines = 1;
  static constexpr int kChunkSteps = 128;
  static constexpr int kTileRows = SUREFOOT_ISA::kTileRows;

  template <int Rows, int Width>
  [[gnu::noinline]] static void multiply(const KBlock<float>& block) {
    MicroKernel<Rows, Width> tile(block.first ? nullptr : block.acc, kAccStride);
    const float* packed = block.packed;
    Lines lines = block.lines;
    for (int left = block.steps; left > 0; --left) {
      LineFormat::multiply_line(tile, packed, kStagedStride<LineByLine>, lines.line, lines.panel_bytes);
      packed += LineFormat::kStagedPerStep;
      lines.advance<Width>();
    }
    tile.save(block.acc, kAccStride);
  }
};

// Inputs stay float32, so 16-bit weights are the only rounding.
template <int InputsPerLine>
struct ExactInputs {
  static constexpr int kStepInputs = InputsPerLine;
  static constexpr int kStagedPerStep = InputsPerLine;

  // Copies `count` inputs, padded with zeros to a whole vector.
  static void pack_activations(const float* inputs, int count, float* packed) {
    for (int i = 0; i < count; i += kLanes) store(packed + i, load(inputs + i, count - i));
  }
};

template <class Element>
struct FloatLines : ExactInputs<sizeof(float) / sizeof(Element)> {
  template <class MicroKernel>
  static SUREFOOT_INLINE void multiply_line(MicroKernel& tile, const float* packed, ptrdiff_t stride, const char* line,
                                            ptrdiff_t panel_bytes) {
    SUREFOOT_UNROLL
    for (int k = 0; k < FloatLines::kStepInputs; ++k) {
      tile.add(packed + k, stride,
               [&](int i) { return load(reinterpret_cast<const Element*>(line + i * panel_bytes) + k * kLanes); });
    }
  }
};

#ifdef SUREFOOT_BF16_DOT

// Inputs are rounded to bfloat16 too, and each float of the staged copy holds a pair of them.
template <>
struct FloatLines<BFloat16> {
  static constexpr int kStepInputs = 2;
  static constexpr int kStagedPerStep = 1;

  static void pack_activations(const float* inputs, int count, float* packed) {
    for (int i = 0; i < count; i += 2 * kLanes) {
      const Vec second = count - i > kLanes ? load(inputs + i + kLanes, count - i - kLanes) : splat(0);
      store(packed + i / 2, map(narrow_to_pairs, load(inputs + i, count - i), second));
    }
  }

  template <class MicroKernel>
  static SUREFOOT_INLINE void multiply_line(MicroKernel& tile, const float* packed, ptrdiff_t stride, const char* line,
                                            ptrdiff_t panel_bytes) {
    tile.add(
        packed, stride, [&](int i) { return load(reinterpret_cast<const float*>(line + i * panel_bytes)); },
        [](Register a, Register b, Register c) { return dot_pairs(a, b, c); });
  }
};

#else

// A lane holds two weights: shifting gives the first as a float, and masking the second.
template <>
struct FloatLines<BFloat16> : ExactInputs<2> {
  template <class MicroKernel>
  static SUREFOOT_INLINE void multiply_line(MicroKernel& tile, const float* packed, ptrdiff_t stride, const char* line,
                                            ptrdiff_t panel_bytes) {
    const auto pairs = [&](int i) { return load(reinterpret_cast<const float*>(line + i * panel_bytes)); };
    tile.add(packed, stride,
             [&](int i) { return map([](Register r) { return (Register)((RegisterBits)r << 16); }, pairs(i)); });
    // Makes the compiler load the line again: holding it in registers would spill sums.
    asm("" : "+r"(line));
    tile.add(packed + 1, stride, [&](int i) {
      return map([](Register r) { return (Register)((RegisterBits)r & 0xffff0000u); }, pairs(i));
    });
  }
};

#endif

template <class Element>
using WeightFormat = LineByLine<FloatLines<Element>>;

}  // namespace surefoot::SUREFOOT_ISA
