// The core of every matmul: a block of rows times a range of panels. Each output has one sum, which walks the inputs
// in order.
//
// The weights come in chunks small enough for the first-level cache, and while the tiles go over one chunk they share
// out the prefetching of the next. Memory and arithmetic then overlap at any number of rows, which is what makes a few
// extra rows nearly free.
#pragma once

#include <span>

#include "gemm/k_block.h"
#include "runtime/kernel.h"

namespace surefoot::SUREFOOT_ISA {

// Where one row is read and written.
struct RowEnds {
  const float* input;
  float* out;
};

// Inlined, or the compiler drops the call as one with no effect.
SUREFOOT_INLINE void prefetch_outputs(std::span<const RowEnds> rows, Range columns) {
  for (const RowEnds& row : rows) {
    for (int column = columns.begin; column < columns.end; column += kLanes) __builtin_prefetch(row.out + column, 1);
  }
}

inline void write_out(std::span<const RowEnds> rows, Range columns, const float* bias, const float* acc) {
  for (const RowEnds& row : rows) {
    for (int column = columns.begin; column < columns.end; column += kLanes) {
      Vec result = load(acc + column - columns.begin);
      if (bias) result = result + load(bias + column, columns.end - column);
      store(row.out + column, result, columns.end - column);
    }
    acc += kAccStride;
  }
}

template <class Format>
class BlockedGemm {
 public:
  using PackedRow = Format::PackedRow;
  using Tiling = TilingOf<Format::kTileRows>;
  static constexpr int kTileRows = Format::kTileRows;

  explicit BlockedGemm(const PackedWeight& weight)
      : weight_(weight),
        panel_bytes_(ptrdiff_t{weight.lines()} * kLineBytes),
        steps_(weight.lines() / Format::kStepLines),
        chunks_(ceil_div(steps_, Format::kChunkSteps)),
        chunk_steps_(ceil_div(steps_, chunks_)) {}

  static int tile_panels(int rows) { return Tiling{rows}.width; }

  // One task's working memory.
  struct Room {
    PackedRow* packed;  // [chunk][row][kStride]
    float* acc;
  };

  Room take_room(int rows, Scratch& scratch) const {
    return {scratch.take<PackedRow>(size_t{kStride} * chunks_ * rows), scratch.take<float>(rows * kAccStride)};
  }

  void pack_activations(std::span<const RowEnds> rows, const Room& room) const {
    const int chunk_inputs = chunk_steps_ * Format::kStepInputs;
    for (size_t row = 0; row < rows.size(); ++row) {
      for (int chunk = 0; chunk < chunks_; ++chunk) {
        const int first = chunk * chunk_inputs;
        Format::pack_activations(rows[row].input + first, std::min(chunk_inputs, weight_.inputs - first),
                                 room.packed + (chunk * rows.size() + row) * kStride);
      }
    }
  }

  // The rows have been staged. `panels` begins at a multiple of the width of their tiling. `bias` may be null.
  void multiply(int matrix, std::span<const RowEnds> rows, Range panels, const float* bias, const Room& room) const {
    const Tiling tiling{static_cast<int>(rows.size())};
    const char* weights = weight_.panel(0, matrix);
    for (int panel = panels.begin; panel < panels.end; panel += tiling.width) {
      const Range columns = {panel * kPanelWidth, std::min(weight_.outputs, (panel + tiling.width) * kPanelWidth)};
      multiply_panels(weights + panel * panel_bytes_, rows, tiling, columns, room);
      write_out(rows, columns, bias, room.acc);
    }
  }

 private:
  static constexpr int kStride = kStagedStride<Format>;

  void multiply_panels(const char* start, std::span<const RowEnds> rows, const Tiling& tiling, Range columns,
                       const Room& room) const {
    const int chunk_bytes = chunk_steps_ * Format::kStepLines * kLineBytes;
    const int prefetch_step = ceil_div(kLineBytes, tiling.count);
    for (int chunk = 0; chunk < chunks_; ++chunk) {
      const int steps = std::min(chunk_steps_, steps_ - chunk * chunk_steps_);
      const ptrdiff_t next = chunk + 1 < chunks_ ? (chunk + 1) * chunk_bytes : tiling.width * panel_bytes_;
      for (int tile = 0; tile < tiling.count; ++tile) {
        const int row = tiling.first_row(tile);
        if (chunk + 1 == chunks_) prefetch_outputs(rows.subspan(row, tiling.height(tile)), columns);
        const uintptr_t prefetch =
            reinterpret_cast<uintptr_t>(start) + next + tile * steps * Format::kStepLines * prefetch_step;
        const KBlock<PackedRow> block = {
            .packed = room.packed + (chunk * tiling.rows + row) * kStride,
            .lines = {start + chunk * chunk_bytes, panel_bytes_, prefetch, prefetch_step},
            .steps = steps,
            .first = chunk == 0,
            .acc = room.acc + row * kAccStride,
        };
        with_tile_shape<Format::kTileRows>(tiling.height(tile), tiling.width,
                                           [&]<int Rows, int Width> { Format::template multiply<Rows, Width>(block); });
      }
    }
  }

  const PackedWeight weight_;
  const ptrdiff_t panel_bytes_;
  const int steps_;
  const int chunks_;
  const int chunk_steps_;
};

}  // namespace surefoot::SUREFOOT_ISA
