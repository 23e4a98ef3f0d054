// What the matmul asks of a format of packed weight.
//
// A format walks the inputs in steps of `kStepInputs`, each `kStepLines` lines of a panel, and at most `kChunkSteps`
// in one pass. `pack_activations` copies part of a row as `kStagedPerStep` of `PackedRow` for each step, padded with
// zeros. `multiply<Rows, Width>` makes a pass, with a tile of at most `kTileRows`.
#pragma once

#include "gemm/microkernel.h"
#include "gemm/packed_weight.h"

namespace surefoot::SUREFOOT_ISA {

constexpr int kAccStride = kWidestTile * kLanes;

// The distance between staged rows. It is fixed, so that a tile finds them all from one pointer.
template <class Format>
constexpr int kStagedStride = Format::kChunkSteps * Format::kStagedPerStep;

// Where a tile is in each of its panels, and what it fetches meanwhile for a later pass.
struct Lines {
  const char* line;
  ptrdiff_t panel_bytes;
  uintptr_t prefetch;  // An integer, as it may point past the weights.
  int prefetch_step;

  const char* of_panel(int index) const { return line + index * panel_bytes; }

  template <int Width>
  SUREFOOT_INLINE void advance() {
    // Into the second-level cache, which can wait for more lines at once than the first.
    SUREFOOT_UNROLL
    for (int i = 0; i < Width; ++i) __builtin_prefetch(reinterpret_cast<const void*>(prefetch + i * panel_bytes), 0, 2);
    line += kLineBytes;
    prefetch += prefetch_step;
  }
};

// One tile going over one chunk of the inputs.
template <class PackedRow>
struct KBlock {
  const PackedRow* packed;
  Lines lines;
  int steps;
  bool first;  // If not, `acc` has those of the chunks before.
  float* acc;
};

}  // namespace surefoot::SUREFOOT_ISA
