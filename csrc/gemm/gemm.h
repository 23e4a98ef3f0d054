// The one GEMM driver, for every weight format. Each output has one sum, which walks the inputs in order.
//
// The weights come in K blocks small enough for the first-level cache, and while the tiles go over one they share out
// the prefetching of a later one. Memory and arithmetic then overlap at any number of rows, which is what makes a few
// extra rows nearly free.
#pragma once

#include <span>
#include <utility>
#include <vector>

#include "gemm/format.h"
#include "runtime/kernel.h"
#include "runtime/work_ranges.h"

namespace surefoot::SUREFOOT_ISA {

// Where one row is read and written.
struct GemmRow {
  const float* input;
  float* out;
};

// A block of rows times a range of panels, on one thread.
template <class Format>
class BlockedGemm {
  using PackedRow = Format::PackedRow;
  using Tiling = TilingOf<Format::kTileRows>;
  static constexpr bool kDecodes = requires { typename Format::Decoded; };

 public:
  static int tile_panels(int rows) { return std::max(Tiling{rows}.width, Format::kLeastWidth); }

  // `bias` is [matrices][outputs], or null.
  BlockedGemm(const PackedWeight& weight, const float* bias, int most_rows, Scratch& scratch)
      : weight_(weight),
        bias_(bias),
        traits_(weight.traits()),
        strips_(weight.strips()),
        k_blocks_(ceil_div(strips_, Format::kBlockStrips)),
        block_strips_(ceil_div(strips_, k_blocks_)),
        block_bytes_(block_strips_ * traits_.strip_lines * kLineBytes),
        panel_bytes_(ptrdiff_t{strips_} * traits_.strip_lines * kLineBytes),
        matrix_bytes_(panel_bytes_ * weight.panels()),
        packed_(scratch.take<PackedRow>(size_t{1} * k_blocks_ * most_rows)),
        acc_(scratch.take<float>(most_rows * kAccStride)) {
    if constexpr (kDecodes) decoded_ = *scratch.take<typename Format::Decoded>(1);
  }

  // These are the rows of every `multiply` until the next call.
  void pack_activations(std::span<const GemmRow> rows) {
    rows_ = rows;
    const int block_inputs = block_strips_ * traits_.strip_inputs;
    for (size_t row = 0; row < rows.size(); ++row) {
      for (int k = 0; k < k_blocks_; ++k) {
        const int first = k * block_inputs, count = std::min(block_inputs, weight_.inputs - first);
        Format::pack_activations(rows[row].input + first, count, packed_[k * rows.size() + row]);
      }
    }
  }

  // `panels` begins at a multiple of `tile_panels`.
  void multiply(int matrix, Range panels) const {
    const int rows = static_cast<int>(rows_.size());
    const Tiling tiling = {.rows = rows, .width = tile_panels(rows)};
    const char* weights = static_cast<const char*>(weight_.data) + matrix * matrix_bytes_;
    for (int panel = panels.begin; panel < panels.end; panel += tiling.width) {
      const Range columns = {panel * kPanelWidth, std::min(weight_.outputs, (panel + tiling.width) * kPanelWidth)};
      multiply_panels(weights + panel * panel_bytes_, tiling, columns);
      write_out(matrix, columns);
    }
  }

 private:
  void multiply_panels(const char* start, const Tiling& tiling, Range columns) const {
    bool decodes = false;
    if constexpr (kDecodes) decodes = tiling.rows > Format::kDirectRows;
    // The decoding and each tile take equal parts of the prefetching, which runs on into the next tile's panels.
    const int prefetch_step = ceil_div(kLineBytes, tiling.count + decodes);
    int later = Format::kPrefetchBytes ? ceil_div(Format::kPrefetchBytes, tiling.width * block_bytes_) : 1;
    uintptr_t later_panels = reinterpret_cast<uintptr_t>(start);
    for (int k = 0; k < k_blocks_; ++k, ++later) {
      for (; later >= k_blocks_; later -= k_blocks_) later_panels += tiling.width * panel_bytes_;
      KBlock<PackedRow> block = {
          .rows = packed_ + ptrdiff_t{k} * tiling.rows,
          .lines = {start + k * block_bytes_, panel_bytes_, later_panels + later * block_bytes_, prefetch_step},
          .decoded = nullptr,
          .strips = std::min(block_strips_, strips_ - k * block_strips_),
          .group_inputs = traits_.group_inputs,
          .first = k == 0,
          .acc = acc_,
      };
      const int prefetch_bytes = block.strips * traits_.strip_lines * prefetch_step;
      if constexpr (kDecodes) {
        if (decodes) {
          Format::decode(block, decoded_);
          block.decoded = decoded_;
          block.lines.prefetch += prefetch_bytes;
        }
      }
      for (int tile = 0, row = 0; tile < tiling.count; ++tile) {
        const int height = (tile + 1 == tiling.count ? tiling.rows : tiling.first_row(tile + 1)) - row;
        if (k + 1 == k_blocks_) prefetch_outputs(rows_.subspan(row, height), columns);
        Format::multiply(height, tiling.width, block);
        row += height;
        block.rows += height;
        block.acc += height * kAccStride;
        block.lines.prefetch += prefetch_bytes;
      }
    }
  }

  // Inlined, or the compiler drops the call as one with no effect.
  static SUREFOOT_INLINE void prefetch_outputs(std::span<const GemmRow> rows, Range columns) {
    for (const GemmRow& row : rows) {
      for (int column = columns.begin; column < columns.end; column += kLanes) __builtin_prefetch(row.out + column, 1);
    }
  }

  void write_out(int matrix, Range columns) const {
    const float *acc = acc_, *bias = bias_ ? bias_ + ptrdiff_t{matrix} * weight_.outputs : nullptr;
    for (const GemmRow& row : rows_) {
      for (int column = columns.begin; column < columns.end; column += kLanes) {
        Vec result = load(acc + column - columns.begin);
        if (bias) result = result + load(bias + column, columns.end - column);
        store(row.out + column, result, columns.end - column);
      }
      acc += kAccStride;
    }
  }

  const PackedWeight& weight_;
  const float* const bias_;
  const FormatTraits traits_;
  const int strips_;
  const int k_blocks_;
  const int block_strips_;
  const ptrdiff_t block_bytes_;
  const ptrdiff_t panel_bytes_;
  const ptrdiff_t matrix_bytes_;
  PackedRow* const packed_;  // [K block][row]
  float* const acc_;
  float* decoded_ = nullptr;
  std::span<const GemmRow> rows_;
};

// Shares a GEMM between threads. A unit of work is a block of rows that have one matrix, times a few of its panels.
// A subclass lists the rows.
template <class Format>
class Gemm : public Kernel {
 public:
  Gemm(const PackedWeight& weight, const float* bias) : weight_(weight), bias_(bias) {}

  int plan(int threads) final {
    blocks_.clear();
    row_tiles_ = most_rows_ = 0;
    list_rows();
    if (blocks_.empty()) return 0;
    unit_panels_ = blocks_.size() == 1 ? BlockedGemm<Format>::tile_panels(most_rows_) : kWidestTile;
    block_units_ = ceil_div(weight_.outputs, unit_panels_ * kPanelWidth);
    const int units = static_cast<int>(blocks_.size()) * block_units_;
    const int64_t lines = int64_t{block_units_} * unit_panels_ * weight_.lines() * row_tiles_;
    const int tasks = static_cast<int>(std::clamp<int64_t>(lines / kFewestTaskLines, 1, std::min(threads, units)));
    ranges_.reset(units, tasks);
    return tasks;
  }

  void run(int task, Scratch& scratch) const final {
    BlockedGemm<Format> gemm(weight_, bias_, most_rows_, scratch);
    const Block* packed = nullptr;
    ranges_.for_each(task, [&](int unit) {
      const Block& block = blocks_[unit / block_units_];
      const int panel = unit % block_units_ * unit_panels_;
      if (std::exchange(packed, &block) != &block)
        gemm.pack_activations(std::span(rows_).subspan(block.rows.begin, block.rows.size()));
      gemm.multiply(block.matrix, {panel, panel + unit_panels_});
    });
  }

 protected:
  // Fills `rows_`, and calls `add_blocks` for each run of them.
  virtual void list_rows() = 0;

  void add_blocks(int matrix, Range rows) {
    const int tiles = ceil_div(rows.size(), Format::kTileRows), blocks = ceil_div(rows.size(), kBlockRows);
    row_tiles_ += tiles;
    for (int block = 0; block < blocks; ++block) {
      const Range own = share(tiles, blocks, block);
      blocks_.push_back(
          {matrix,
           {rows.begin + own.begin * Format::kTileRows, std::min(rows.end, rows.begin + own.end * Format::kTileRows)}});
      most_rows_ = std::max(most_rows_, blocks_.back().rows.size());
    }
  }

  std::vector<GemmRow> rows_;

 private:
  static constexpr int kFewestTaskLines = 1024;
  // Enough that reading the weights again for each block costs little. Every height of tile divides it.
  static constexpr int kBlockRows = 96;

  struct Block {
    int matrix;
    Range rows;
  };

  const PackedWeight weight_;
  const float* const bias_;

  std::vector<Block> blocks_;
  int row_tiles_ = 0;
  int most_rows_ = 0;
  int unit_panels_ = 0;
  int block_units_ = 0;
  mutable WorkRanges ranges_;
};

}  // namespace surefoot::SUREFOOT_ISA
