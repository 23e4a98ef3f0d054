// The core of every matmul: a block of rows times a range of panels. Each output has one sum, which walks the inputs
// in order.
//
// The weights come in chunks small enough for the first-level cache, and while the tiles go over one chunk they share
// out the prefetching of the next. Memory and arithmetic then overlap at any number of rows, which is what makes a few
// extra rows nearly free.
#pragma once

#include "kernels/weight_formats.h"
#include "runtime/kernel.h"

namespace surefoot::SUREFOOT_ISA {

// Where one row is read and written.
struct RowEnds {
  const float* input;
  float* out;
};

template <class Format>
class PanelProduct {
 public:
  explicit PanelProduct(const PackedWeight& weight)
      : weight_(weight),
        panel_bytes_(ptrdiff_t{weight.lines} * kLineBytes),
        chunks_(ceil_div(weight.lines, kChunkLines)),
        chunk_lines_(ceil_div(weight.lines, chunks_)) {}

  // The most rows of one call for which its inputs stay in the cache, in whole tiles.
  int block_rows() const {
    const int cached_rows = kStagedBytes / (chunks_ * kStagedStride * static_cast<int>(sizeof(float)));
    return std::clamp(cached_rows, kFewestBlockRows, kMostBlockRows) / kTileRows * kTileRows;
  }

  // `panels` begins at a multiple of the width of the rows' tiling. `bias` may be null.
  void run(int matrix, const RowEnds* rows, int count, Range panels, const float* bias, Scratch& scratch) const {
    const Tiling tiling{count};
    const float* staged = stage(rows, count, scratch);
    float* sums = scratch.take<float>(count * kSumStride);
    const char* weights = static_cast<const char*>(weight_.data) + panel_bytes_ * weight_.panels() * matrix;
    for (int panel = panels.begin; panel < panels.end; panel += tiling.width) {
      multiply_panels(weights + panel * panel_bytes_, tiling, staged, sums);
      write_out(rows, tiling, panel, bias, sums);
    }
  }

 private:
  static constexpr int kChunkLines = 128;
  static constexpr int kStagedStride = kChunkLines * Format::kStagedPerLine;
  static constexpr int kSumStride = kWidestTile * kLanes;
  static constexpr int kStagedBytes = 256 << 10;  // Half of a small second-level cache.
  static constexpr int kFewestBlockRows = 36;
  static constexpr int kMostBlockRows = 96;

  struct Pass {
    const float* staged;
    const char* weights;
    ptrdiff_t panel_bytes;
    int lines;
    uintptr_t prefetch;  // An integer, as it may point past the weights.
    int prefetch_step;
    bool first;
    float* sums;
  };

  // Copies the rows to [chunk][row][kStagedStride], where a tile finds them at fixed offsets from one pointer.
  const float* stage(const RowEnds* rows, int count, Scratch& scratch) const {
    float* staged = scratch.take<float>(size_t{kStagedStride} * chunks_ * count);
    const int chunk_inputs = chunk_lines_ * Format::kInputsPerLine;
    for (int row = 0; row < count; ++row) {
      for (int chunk = 0; chunk < chunks_; ++chunk) {
        const int first = chunk * chunk_inputs;
        Format::stage(rows[row].input + first, std::min(chunk_inputs, weight_.inputs - first),
                      staged + (chunk * count + row) * kStagedStride);
      }
    }
    return staged;
  }

  void multiply_panels(const char* start, const Tiling& tiling, const float* staged, float* sums) const {
    const int chunk_bytes = chunk_lines_ * kLineBytes;
    const int prefetch_step = ceil_div(kLineBytes, tiling.count);
    for (int chunk = 0; chunk < chunks_; ++chunk) {
      const int lines = std::min(chunk_lines_, weight_.lines - chunk * chunk_lines_);
      const ptrdiff_t next = chunk + 1 < chunks_ ? (chunk + 1) * chunk_bytes : tiling.width * panel_bytes_;
      for (int tile = 0; tile < tiling.count; ++tile) {
        const int row = tiling.first_row(tile);
        const Pass pass = {
            .staged = staged + (chunk * tiling.rows + row) * kStagedStride,
            .weights = start + chunk * chunk_bytes,
            .panel_bytes = panel_bytes_,
            .lines = lines,
            .prefetch = reinterpret_cast<uintptr_t>(start) + next + tile * lines * prefetch_step,
            .prefetch_step = prefetch_step,
            .first = chunk == 0,
            .sums = sums + row * kSumStride,
        };
        with_tile_shape(tiling.height(tile), tiling.width, [&]<int Rows, int Width> { multiply<Rows, Width>(pass); });
      }
    }
  }

  template <int Rows, int Width>
  [[gnu::noinline]] static void multiply(const Pass& pass) {
    Tile<Rows, Width> tile(pass.first ? nullptr : pass.sums, kSumStride);
    const float* staged = pass.staged;
    const char* line = pass.weights;
    const ptrdiff_t panel_bytes = pass.panel_bytes;
    uintptr_t prefetch = pass.prefetch;
    for (int left = pass.lines; left > 0; --left) {
      SUREFOOT_UNROLL
      for (int i = 0; i < Width; ++i) __builtin_prefetch(reinterpret_cast<const void*>(prefetch + i * panel_bytes));
      Format::multiply_line(tile, staged, kStagedStride, line, panel_bytes);
      staged += Format::kStagedPerLine;
      line += kLineBytes;
      prefetch += pass.prefetch_step;
    }
    tile.save(pass.sums, kSumStride);
  }

  void write_out(const RowEnds* rows, const Tiling& tiling, int panel, const float* bias, const float* sums) const {
    const int first = panel * kPanelWidth;
    const int end = std::min(weight_.outputs, first + tiling.width * kPanelWidth);
    for (int row = 0; row < tiling.rows; ++row) {
      for (int column = first; column < end; column += kLanes) {
        Vec result = load(sums + row * kSumStride + column - first);
        if (bias) result = result + load(bias + column, end - column);
        store(rows[row].out + column, result, end - column);
      }
    }
  }

  const PackedWeight weight_;
  const ptrdiff_t panel_bytes_;
  const int chunks_;
  const int chunk_lines_;
};

}  // namespace surefoot::SUREFOOT_ISA
