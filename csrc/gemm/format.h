// What a weight format supplies, and what it is given. A format is a class of static members in formats/.
//
// For the GEMM:
//   kDot              The dot product that its micro-kernels use, as compiled here.
//   kTileRows         The most rows in a tile.
//   kLeastWidth       The fewest panels in a tile, and kMostWidth the most.
//   kBlockInputs      The most inputs in a K block.
//   kPrefetchBytes    How far ahead to fetch the weights of a tile's panels together. At least one K block is.
//   PackedRow         One row's activations over a K block.
//   pack_activations  Fills one from `count` inputs, padded with zeros to whole strips.
//   multiply          Adds the products of one tile and one K block to the accumulators.
// If decoding its weights is costly:
//   kDirectRows       So many rows decode them in registers. More rows share a copy in the first-level cache.
//   Decoded, decode   That copy, of one K block. The sums must be the same either way.
// Unless Python lays it out:
//   pack_weights      Writes the strips of `count` inputs of one panel.
// If it can be an embedding table:
//   read              The weights of one output, as floats.
#pragma once

#include "gemm/microkernel.h"
#include "gemm/packed_weight.h"

namespace surefoot::SUREFOOT_ISA {

// Between the accumulators of two rows.
constexpr int kAccStride = kWidestTile * kLanes;

// Into the second-level cache, which can wait for more lines at once than the first.
template <int Width>
SUREFOOT_INLINE void prefetch_panels(uintptr_t first, ptrdiff_t panel_bytes) {
  SUREFOOT_UNROLL
  for (int i = 0; i < Width; ++i) __builtin_prefetch(reinterpret_cast<const void*>(first + i * panel_bytes), 0, 2);
}

// Where a tile is in each of its panels, and what it fetches meanwhile for a later K block.
struct Lines {
  const char* line;
  ptrdiff_t panel_bytes;
  uintptr_t prefetch;  // An integer, as it may point past the weights.
  int prefetch_step;   // For each line.

  const char* of_panel(int index) const { return line + index * panel_bytes; }

  template <int Width>
  SUREFOOT_INLINE void advance() {
    prefetch_panels<Width>(prefetch, panel_bytes);
    line += kLineBytes;
    prefetch += prefetch_step;
  }
};

// One tile's share of a K block: a run of the inputs whose weights fit in the first-level cache.
template <class PackedRow>
struct KBlock {
  const PackedRow* rows;
  Lines lines;
  const float* decoded;  // Null unless the tiles share a decoded copy of the lines.
  int strips;
  const FormatTraits* traits;
  bool first;  // If not, `acc` has the sums of the K blocks before.
  float* acc;
};

// Part of one panel as a checkpoint has it, padded with zeros. It is whole strips of any format that is packed here.
constexpr int kPackInputs = 64;
template <class Source>
using SourceRows = Source[kPanelWidth][kPackInputs];

}  // namespace surefoot::SUREFOOT_ISA
