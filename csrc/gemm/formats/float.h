// Weights of float32, float16 or bfloat16. A strip is one line: [16] of float32 for one input, and for two inputs
// [2][16] of float16 or [16][2] of bfloat16.
#pragma once

#include "gemm/format.h"
#include "simd/transpose.h"

namespace surefoot::SUREFOOT_ISA {

// Two ways to hold activations. A term is what one instruction adds to a sum, and takes one float of a packed row.

// They stay float32, so 16-bit weights are the only rounding.
struct FloatTerms {
  static constexpr Dot kDot = Dot::kFloat;
  static constexpr int kInputs = 1;

  // Pads with zeros to a whole vector.
  static void pack(const float* inputs, int count, float* packed) {
    for (int i = 0; i < count; i += kLanes) store(packed + i, load(inputs + i, count - i));
  }
  static SUREFOOT_INLINE Register accumulate(Register a, Register b, Register c) { return multiply_add(a, b, c); }
};

#ifdef SUREFOOT_BF16_DOT
// They are rounded to bfloat16, and a term is a pair of them.
struct PairTerms {
  static constexpr Dot kDot = Dot::kBFloat16;
  static constexpr int kInputs = 2;

  static void pack(const float* inputs, int count, float* packed) {
    for (int i = 0; i < count; i += 2 * kLanes) {
      const Vec second = count - i > kLanes ? load(inputs + i + kLanes, count - i - kLanes) : splat(0);
      store(packed + i / 2, map(narrow_to_pairs, load(inputs + i, count - i), second));
    }
  }
  static SUREFOOT_INLINE Register accumulate(Register a, Register b, Register c) { return dot_pairs(a, b, c); }
};

// For weights that fit in bfloat16.
using BFloat16Terms = PairTerms;
#else
using BFloat16Terms = FloatTerms;
#endif

template <class Element>
class FloatFormat {
  static constexpr bool kInterleaved = std::is_same_v<Element, BFloat16>;
  static constexpr int kLineInputs = sizeof(float) / sizeof(Element);
  using Terms = std::conditional_t<kInterleaved, BFloat16Terms, FloatTerms>;
  static constexpr int kLineTerms = kLineInputs / Terms::kInputs;

 public:
  static constexpr Dot kDot = Terms::kDot;
  static constexpr int kTileRows = SUREFOOT_ISA::kTileRows;
  static constexpr int kLeastWidth = 1;
  static constexpr int kMostWidth = kWidestTile;
  static constexpr int kBlockInputs = 128 * kLineInputs;
  static constexpr int kPrefetchBytes = 0;
  using PackedRow = float[kBlockInputs / kLineInputs * kLineTerms];

  static void pack_activations(const PackedWeight&, const float* inputs, int count, PackedRow& row) {
    Terms::pack(inputs, count, row);
  }

  static void multiply(int rows, int width, const KBlock<PackedRow>& block) {
    with_tile_shape(rows, width, [&]<int Rows, int Width> { micro_kernel<Rows, Width>(block); });
  }

  static void pack_weights(const SourceRows<Element>& source, int count, char* line) {
    alignas(kLineBytes) Element lanes[kPackInputs / kLineInputs][kPanelWidth][kLineInputs];
    for (int first = 0; first < kPackInputs; first += kLanes * kLineInputs) {
      transpose(
          [&](int row, int lane) -> Register {
            return *reinterpret_cast<const UnalignedRegister*>(source[row] + first + lane * kLineInputs);
          },
          lanes[first / kLineInputs]);
    }
    for (int i = 0; i < ceil_div(count, kLineInputs); ++i, line += kLineBytes) {
      if constexpr (std::is_same_v<Element, Float16>) {
        for (int lane = 0; lane < kPanelWidth; ++lane) {
          reinterpret_cast<Element*>(line)[lane].bits = lanes[i][lane][0].bits;
          reinterpret_cast<Element*>(line)[kPanelWidth + lane].bits = lanes[i][lane][1].bits;
        }
      } else {
        std::memcpy(line, lanes[i], kLineBytes);
      }
    }
  }

  static void read(const PackedWeight& weight, const char* panel, int lane, float* row) {
    for (int input = 0; input < weight.inputs; ++input) {
      const int index = kInterleaved ? (input / 2 * kPanelWidth + lane) * 2 + input % 2 : input * kPanelWidth + lane;
      row[input] = widen(reinterpret_cast<const Element*>(panel)[index]);
    }
  }

 private:
  template <int Rows, int Width>
  [[gnu::noinline]] static void micro_kernel(const KBlock<PackedRow>& block) {
    MicroKernel<Rows, Width> tile(block.first ? nullptr : block.acc, kAccStride);
    const float* packed = *block.rows;
    Lines lines = block.lines;
    for (int left = block.strips; left > 0; --left) {
      add_line(tile, packed, lines.line, lines.panel_bytes);
      packed += kLineTerms;
      lines.advance<Width>();
    }
    tile.save(block.acc, kAccStride);
  }

  // One line of each of the tile's panels.
  template <int Rows, int Width>
  static SUREFOOT_INLINE void add_line(MicroKernel<Rows, Width>& tile, const float* packed, const char* line,
                                       ptrdiff_t panel_bytes) {
    constexpr ptrdiff_t kStride = std::extent_v<PackedRow>;
    const auto pairs = [&](int i) { return load(reinterpret_cast<const float*>(line + i * panel_bytes)); };
    if constexpr (kDot == Dot::kBFloat16) {
      tile.add(packed, kStride, pairs, [](Register a, Register b, Register c) { return Terms::accumulate(a, b, c); });
    } else if constexpr (kInterleaved) {
      // A lane holds two weights: shifting gives the first as a float, and masking the second.
      tile.add(packed, kStride,
               [&](int i) { return map([](Register r) { return (Register)((RegisterBits)r << 16); }, pairs(i)); });
      // Makes the compiler load the line again: holding it in registers would spill accumulators.
      asm("" : "+r"(line));
      tile.add(packed + 1, kStride, [&](int i) {
        return map([](Register r) { return (Register)((RegisterBits)r & 0xffff0000u); }, pairs(i));
      });
    } else {
      SUREFOOT_UNROLL
      for (int k = 0; k < kLineInputs; ++k) {
        tile.add(packed + k, kStride,
                 [&](int i) { return load(reinterpret_cast<const Element*>(line + i * panel_bytes) + k * kLanes); });
      }
    }
  }
};

}  // namespace surefoot::SUREFOOT_ISA
