// What a weight format supplies, and what it is given. A format is a class of static members in formats/.
//
// For the GEMM:
//   kDot              The dot product that its micro-kernels use, as compiled here.
//   kTileRows         The most rows in a tile.
//   kLeastWidth       The fewest panels in a tile, and kMostWidth the most.
//   kBlockInputs      The most inputs in a K block.
//   kPrefetchBytes    How far ahead to fetch the weights of a tile's long panels together. At least one K block is.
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

// Fetches weights for a later K block or tile, a step at a time while a micro-kernel works.
class Prefetcher {
 public:
  // Panels that are `panel_bytes` apart or, if that is 0, one run of memory.
  struct Share {
    uintptr_t first;  // An integer, as it may point past the weights.
    ptrdiff_t panel_bytes;
    int line_step;  // The bytes of each panel to fetch for each packed line of the K block.
  };

  // For a loop that calls `next` so many times for so many packed lines.
  SUREFOOT_INLINE Prefetcher(const Share& share, int width, int calls = 1, int lines = 1) : at_(share.first) {
    const int step = ceil_div(share.line_step * lines, calls);
    stride_ = share.panel_bytes ? share.panel_bytes : step;
    step_ = share.panel_bytes ? step : step * width;
  }

  // By default into the second-level cache, which can wait for more lines at once than the first.
  template <int Width, bool FirstLevel = false>
  SUREFOOT_INLINE void next() {
    SUREFOOT_UNROLL
    for (int i = 0; i < Width; ++i)
      __builtin_prefetch(reinterpret_cast<const void*>(at_ + i * stride_), 0, FirstLevel ? 3 : 2);
    at_ += step_;
  }

 private:
  uintptr_t at_;
  ptrdiff_t stride_;
  ptrdiff_t step_;
};

// Where a tile is in each of its panels.
struct Lines {
  const char* line;
  ptrdiff_t panel_bytes;

  const char* of_panel(int index) const { return line + index * panel_bytes; }
};

// One tile's share of a K block: a run of the inputs whose weights fit in the first-level cache.
template <class PackedRow>
struct KBlock {
  const PackedRow* rows;
  Lines lines;
  Prefetcher::Share prefetch;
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
