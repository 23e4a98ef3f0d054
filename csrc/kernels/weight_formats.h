// How the matmul reads each format of packed weight. See PackedWeight for the layouts.
#pragma once

#include "kernels/model_args.h"
#include "kernels/tile.h"

namespace surefoot::SUREFOOT_ISA {

// Inputs stay float32, so 16-bit weights are the only rounding.
template <int InputsPerLine>
struct ExactInputs {
  static constexpr int kInputsPerLine = InputsPerLine;
  static constexpr int kStagedPerLine = InputsPerLine;

  // Copies `count` inputs, padded with zeros to a whole vector.
  static void stage(const float* inputs, int count, float* staged) {
    for (int i = 0; i < count; i += kLanes) store(staged + i, load(inputs + i, count - i));
  }
};

// `multiply_line` adds one line of each of a tile's panels, which lie `panel_bytes` apart.
template <class Element>
struct WeightFormat : ExactInputs<sizeof(float) / sizeof(Element)> {
  template <class Tile>
  static SUREFOOT_INLINE void multiply_line(Tile& tile, const float* staged, ptrdiff_t stride, const char* line,
                                            ptrdiff_t panel_bytes) {
    SUREFOOT_UNROLL
    for (int k = 0; k < WeightFormat::kInputsPerLine; ++k) {
      tile.add(staged + k, stride,
               [&](int i) { return load(reinterpret_cast<const Element*>(line + i * panel_bytes) + k * kLanes); });
    }
  }
};

#ifdef SUREFOOT_BF16_DOT

// Inputs are rounded to bfloat16 too, and each float of the staged copy holds a pair of them.
template <>
struct WeightFormat<BFloat16> {
  static constexpr int kInputsPerLine = 2;
  static constexpr int kStagedPerLine = 1;

  static void stage(const float* inputs, int count, float* staged) {
    for (int i = 0; i < count; i += 2 * kLanes) {
      const Vec second = count - i > kLanes ? load(inputs + i + kLanes, count - i - kLanes) : splat(0);
      store(staged + i / 2, map(narrow_to_pairs, load(inputs + i, count - i), second));
    }
  }

  template <class Tile>
  static SUREFOOT_INLINE void multiply_line(Tile& tile, const float* staged, ptrdiff_t stride, const char* line,
                                            ptrdiff_t panel_bytes) {
    tile.add(
        staged, stride, [&](int i) { return load(reinterpret_cast<const float*>(line + i * panel_bytes)); },
        [](Register a, Register b, Register c) { return dot_pairs(a, b, c); });
  }
};

#else

// A lane holds two weights: shifting gives the first as a float, and masking the second.
template <>
struct WeightFormat<BFloat16> : ExactInputs<2> {
  template <class Tile>
  static SUREFOOT_INLINE void multiply_line(Tile& tile, const float* staged, ptrdiff_t stride, const char* line,
                                            ptrdiff_t panel_bytes) {
    const auto pairs = [&](int i) { return load(reinterpret_cast<const float*>(line + i * panel_bytes)); };
    tile.add(staged, stride,
             [&](int i) { return map([](Register r) { return (Register)((RegisterBits)r << 16); }, pairs(i)); });
    // Makes the compiler load the line again: holding it in registers would spill sums.
    asm("" : "+r"(line));
    tile.add(staged + 1, stride, [&](int i) {
      return map([](Register r) { return (Register)((RegisterBits)r & 0xffff0000u); }, pairs(i));
    });
  }
};

#endif

}  // namespace surefoot::SUREFOOT_ISA
