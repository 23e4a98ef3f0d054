// out = input × weightᵀ + bias. Each output has one sum, which walks the inputs in order.
//
// A task is a block of rows times a range of panels. It takes the weights in chunks small enough for the first-level
// cache, and while its tiles go over one chunk they share out the prefetching of the next. Memory and arithmetic
// then overlap at any number of rows, which is what makes a few extra rows nearly free.
#pragma once

#include "kernels/weight_formats.h"
#include "runtime/kernel.h"

namespace surefoot::SUREFOOT_ISA {

template <class Format>
class Linear final : public Kernel {
 public:
  explicit Linear(const LinearArgs& args)
      : args_(args),
        panel_bytes_(ptrdiff_t{args.weight.lines} * kLineBytes),
        chunks_(ceil_div(args.weight.lines, kChunkLines)),
        chunk_lines_(ceil_div(args.weight.lines, chunks_)) {}

  int plan(int threads) override {
    rows_ = args_.live.read();
    if (rows_ == 0) return 0;
    const int cached_rows = kStagedBytes / (chunks_ * kStagedStride * static_cast<int>(sizeof(float)));
    const int block_tiles = std::clamp(cached_rows, kFewestBlockRows, kMostBlockRows) / kTileRows;
    row_tiles_ = ceil_div(rows_, kTileRows);
    row_blocks_ = ceil_div(row_tiles_, block_tiles);
    panel_step_ = row_blocks_ == 1 ? Tiling{rows_}.width : kWidestTile;
    panel_groups_ = ceil_div(args_.weight.outputs, panel_step_ * kPanelWidth);
    const int64_t lines = int64_t{panel_groups_} * panel_step_ * args_.weight.lines * row_tiles_;
    const int wanted = static_cast<int>(std::clamp<int64_t>(lines / kFewestTaskLines, 1, threads * kTasksPerThread));
    column_blocks_ = std::min(panel_groups_, round_up(ceil_div(wanted, row_blocks_), wanted < threads ? 1 : threads));
    return row_blocks_ * column_blocks_;
  }

  void run(int task, Scratch& scratch) const override {
    const Range tiles = share(row_tiles_, row_blocks_, task % row_blocks_);
    const Range rows = {tiles.begin * kTileRows, std::min(rows_, tiles.end * kTileRows)};
    const Range groups = share(panel_groups_, column_blocks_, task / row_blocks_);
    const Tiling tiling{rows.size()};
    const float* staged = stage(rows, scratch);
    float* sums = scratch.take<float>(rows.size() * kSumStride);
    for (int panel = groups.begin * panel_step_; panel < groups.end * panel_step_; panel += tiling.width) {
      multiply_panels(panel, tiling, staged, sums);
      write_out(rows, panel, tiling.width, sums);
    }
  }

 private:
  static constexpr int kChunkLines = 128;
  static constexpr int kStagedStride = kChunkLines * Format::kStagedPerLine;
  static constexpr int kSumStride = kWidestTile * kLanes;
  static constexpr int kStagedBytes = 256 << 10;  // Half of a small second-level cache.
  static constexpr int kFewestBlockRows = 36;
  static constexpr int kMostBlockRows = 96;
  static constexpr int kFewestTaskLines = 1024;
  static constexpr int kTasksPerThread = 4;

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
  const float* stage(Range rows, Scratch& scratch) const {
    float* staged = scratch.take<float>(size_t{kStagedStride} * chunks_ * rows.size());
    const int chunk_inputs = chunk_lines_ * Format::kInputsPerLine;
    for (int row = 0; row < rows.size(); ++row) {
      for (int chunk = 0; chunk < chunks_; ++chunk) {
        const int first = chunk * chunk_inputs;
        Format::stage(args_.input[rows.begin + row] + first, std::min(chunk_inputs, args_.weight.inputs - first),
                      staged + (chunk * rows.size() + row) * kStagedStride);
      }
    }
    return staged;
  }

  void multiply_panels(int panel, const Tiling& tiling, const float* staged, float* sums) const {
    const char* start = static_cast<const char*>(args_.weight.data) + panel * panel_bytes_;
    const int chunk_bytes = chunk_lines_ * kLineBytes;
    const int prefetch_step = ceil_div(kLineBytes, tiling.count);
    for (int chunk = 0; chunk < chunks_; ++chunk) {
      const int lines = std::min(chunk_lines_, args_.weight.lines - chunk * chunk_lines_);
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

  void write_out(Range rows, int panel, int width, const float* sums) const {
    const int first = panel * kPanelWidth;
    const int end = std::min(args_.weight.outputs, first + width * kPanelWidth);
    for (int row = 0; row < rows.size(); ++row) {
      for (int column = first; column < end; column += kLanes) {
        Vec result = load(sums + row * kSumStride + column - first);
        if (args_.bias) result = result + load(args_.bias + column, end - column);
        store(args_.out[rows.begin + row] + column, result, end - column);
      }
    }
  }

  const LinearArgs args_;
  const ptrdiff_t panel_bytes_;
  const int chunks_;
  const int chunk_lines_;
  int rows_ = 0;
  int row_tiles_ = 0;
  int row_blocks_ = 0;
  int panel_step_ = 0;
  int panel_groups_ = 0;
  int column_blocks_ = 0;
};

inline KernelPtr make_linear(const LinearArgs& args) {
  return with_element_type(args.weight.dtype, [&]<class Element>(Element) -> KernelPtr {
    return std::make_unique<Linear<WeightFormat<Element>>>(args);
  });
}

}  // namespace surefoot::SUREFOOT_ISA
