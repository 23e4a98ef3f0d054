// Weights of float32, float16 or bfloat16. A strip is one line: [16] of float32 for one input, and for two inputs
// [2][16] of float16 or [16][2] of bfloat16.
//
// With bfloat16 weights the activations are rounded to bfloat16 too. With the others they stay float32.
#pragma once

#include <limits>

#include "gemm/format.h"
#include "simd/transpose.h"

namespace surefoot::SUREFOOT_ISA {

// That of the micro-kernels for bfloat16 activations, as compiled here.
constexpr Dot kPairDot = kPairTerms == 1 ? Dot::kBFloat16 : Dot::kFloat;

template <class Element>
class FloatFormat {
  static constexpr bool kInterleaved = std::is_same_v<Element, BFloat16>;
  static constexpr int kLineInputs = sizeof(float) / sizeof(Element);
  static constexpr int kLineTerms = kInterleaved ? kPairTerms : kLineInputs;
  // Without the dot product, widening bfloat16 takes the ports that multiply.
  static constexpr bool kWidens = kInterleaved && kPairTerms == 2;
  static constexpr int kCopyWidth = tile_width(SUREFOOT_ISA::kTileRows);

 public:
  static constexpr Dot kDot = kInterleaved ? kPairDot : Dot::kFloat;
  static constexpr int kTileRows = SUREFOOT_ISA::kTileRows;
  static constexpr int kLeastWidth = 1;
  static constexpr int kMostWidth = kWidestTile;
  static constexpr int kBlockInputs = kWidens ? 128 : 128 * kLineInputs;
  static constexpr int kPrefetchBytes = 0;
  using PackedRow = float[kBlockInputs / kLineInputs * kLineTerms];
  static constexpr int kDirectRows = kWidens ? 8 * kTileRows : std::numeric_limits<int>::max();
  using Decoded = float[kWidens ? kBlockInputs * kCopyWidth * kLanes : 1];  // [term][panel][16]

  static void pack_activations(const PackedWeight&, const float* inputs, int count, PackedRow& row) {
    if constexpr (kInterleaved) return pack_terms(inputs, count, row);
    for (int i = 0; i < count; i += kLanes) store(row + i, load(inputs + i, count - i));
  }

  static void multiply(int rows, int width, const KBlock<PackedRow>& block) {
    with_tile_shape(rows, width, [&]<int Rows, int Width> {
      // Rows are cut into tiles of nearly one height, so those that share a copy are high.
      if constexpr (kWidens && Rows >= kTileRows - 2 && Width == kCopyWidth) {
        if (block.decoded) return multiply_copy<Rows>(block);
      }
      micro_kernel<Rows, Width>(block);
    });
  }

  static void decode(const KBlock<PackedRow>& block, float* decoded) {
    Lines lines = block.lines;
    Prefetcher prefetcher(block.prefetch, kCopyWidth);
    for (int left = block.strips; left > 0; --left, lines.line += kLineBytes, decoded += 2 * kCopyWidth * kLanes) {
      SUREFOOT_UNROLL
      for (int i = 0; i < kCopyWidth; ++i) {
        const Vec pairs = load(reinterpret_cast<const float*>(lines.of_panel(i)));
        store(decoded + i * kLanes, map([](Register r) { return upper_halves(r); }, pairs));
        store(decoded + (kCopyWidth + i) * kLanes, map([](Register r) { return lower_halves(r); }, pairs));
      }
      prefetcher.next<kCopyWidth>();
    }
  }

  static void pack_weights(const SourceRows<Element>& source, int count, char* line) {
    alignas(kLineBytes) Element lanes[kPackInputs / kLineInputs][kPanelWidth][kLineInputs];
    for (int first = 0; first < kPackInputs; first += kLanes * kLineInputs) {
      transpose(
          [&](int row, int lane) -> Register {
            const Register words =
                *reinterpret_cast<const UnalignedRegister*>(source[row] + first + lane * kLineInputs);
            return kInterleaved ? flush_tiny_pairs(words) : words;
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
    Prefetcher prefetcher(block.prefetch, Width);
    for (int left = block.strips; left > 0; --left) {
      add_line(tile, packed, lines.line, lines.panel_bytes);
      packed += kLineTerms;
      lines.line += kLineBytes;
      prefetcher.next<Width>();
    }
    tile.save(block.acc, kAccStride);
  }

  template <int Rows>
  [[gnu::noinline]] static void multiply_copy(const KBlock<PackedRow>& block) {
    MicroKernel<Rows, kCopyWidth> tile(block.first ? nullptr : block.acc, kAccStride);
    const float *packed = *block.rows, *weights = block.decoded;
    Prefetcher prefetcher(block.prefetch, kCopyWidth);
    for (int left = block.strips; left > 0; --left) {
      SUREFOOT_UNROLL
      for (int term = 0; term < 2; ++term, weights += kCopyWidth * kLanes) {
        tile.add(
            packed++, std::extent_v<PackedRow>, [&](int i) { return load(weights + i * kLanes); },
            [](Register a, Register b, Register c) { return add_exact_product(a, b, c); });
      }
      prefetcher.next<kCopyWidth>();
    }
    tile.save(block.acc, kAccStride);
  }

  // One line of each of the tile's panels.
  template <int Rows, int Width>
  static SUREFOOT_INLINE void add_line(MicroKernel<Rows, Width>& tile, const float* packed, const char* line,
                                       ptrdiff_t panel_bytes) {
    constexpr ptrdiff_t kStride = std::extent_v<PackedRow>;
    if constexpr (kInterleaved) {
      tile.add_bfloat16(packed, kStride, [&](int i) { return line + i * panel_bytes; });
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
