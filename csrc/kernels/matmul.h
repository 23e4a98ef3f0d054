// out = input × weightᵀ + bias, against one matrix or against those of a stack that each row chooses.
#pragma once

#include <numeric>
#include <span>
#include <vector>

#include "kernels/panel_product.h"

namespace surefoot::SUREFOOT_ISA {

// A task is a block of rows that share a matrix, times a range of its panels. A subclass lists the rows.
template <class Format>
class Matmul : public Kernel {
 public:
  Matmul(const PackedWeight& weight, const float* bias) : weight_(weight), bias_(bias), product_(weight) {}

  int plan(int threads) final {
    blocks_.clear();
    row_tiles_ = 0;
    list_rows();
    const int blocks = static_cast<int>(blocks_.size());
    if (blocks == 0) return 0;
    panel_step_ = blocks == 1 ? TilingOf<Format::kTileRows>{blocks_[0].rows.size()}.width : kWidestTile;
    panel_groups_ = ceil_div(weight_.outputs, panel_step_ * kPanelWidth);
    const int64_t lines = int64_t{panel_groups_} * panel_step_ * weight_.lines() * row_tiles_;
    const int wanted = static_cast<int>(std::clamp<int64_t>(lines / kFewestTaskLines, 1, threads * kTasksPerThread));
    column_blocks_ = std::min(panel_groups_, round_up(ceil_div(wanted, blocks), wanted < threads ? 1 : threads));
    return blocks * column_blocks_;
  }

  void run(int task, Scratch& scratch) const final {
    const int blocks = static_cast<int>(blocks_.size());
    const Block& block = blocks_[task % blocks];
    const Range groups = share(panel_groups_, column_blocks_, task / blocks);
    product_.run(block.matrix, &rows_[block.rows.begin], block.rows.size(),
                 {groups.begin * panel_step_, groups.end * panel_step_}, bias_, scratch);
  }

 protected:
  // Fills `rows_`, and calls `add_blocks` for each run of them.
  virtual void list_rows() = 0;

  void add_blocks(int matrix, Range rows) {
    const int tiles = ceil_div(rows.size(), Format::kTileRows), blocks = ceil_div(rows.size(), product_.block_rows());
    row_tiles_ += tiles;
    for (int block = 0; block < blocks; ++block) {
      const Range own = share(tiles, blocks, block);
      blocks_.push_back(
          {matrix,
           {rows.begin + own.begin * Format::kTileRows, std::min(rows.end, rows.begin + own.end * Format::kTileRows)}});
    }
  }

  std::vector<RowEnds> rows_;

 private:
  static constexpr int kFewestTaskLines = 1024;
  static constexpr int kTasksPerThread = 4;

  struct Block {
    int matrix;
    Range rows;
  };

  const PackedWeight weight_;
  const float* const bias_;
  const PanelProduct<Format> product_;
  std::vector<Block> blocks_;
  int row_tiles_ = 0;
  int panel_step_ = 0;
  int panel_groups_ = 0;
  int column_blocks_ = 0;
};

template <class Format>
class Linear final : public Matmul<Format> {
 public:
  explicit Linear(const LinearArgs& args) : Matmul<Format>(args.weight, args.bias), args_(args) {}

 private:
  void list_rows() override {
    const int live = args_.live.read();
    this->rows_.resize(live);
    for (int row = 0; row < live; ++row) this->rows_[row] = {args_.input[row], args_.out[row]};
    this->add_blocks(0, {0, live});
  }

  const LinearArgs args_;
};

template <class Format>
class GroupedLinear final : public Matmul<Format> {
 public:
  explicit GroupedLinear(const GroupedLinearArgs& args) : Matmul<Format>(args.stack, nullptr), args_(args) {}

 private:
  static constexpr int kNoMatrix = -1;

  // A counting sort by matrix, so that each is read once, and only if some row chose it.
  void list_rows() override {
    const int live = args_.live.read(), choices = args_.chosen.columns, matrices = args_.stack.matrices;
    starts_.assign(matrices + 1, 0);
    for (int row = 0; row < live; ++row) {
      for (const int matrix : std::span(args_.chosen[row], choices)) {
        if (matrix != kNoMatrix) ++starts_[1 + checked("the chosen matrix", matrix, matrices)];
      }
    }
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    for (int matrix = 0; matrix < matrices; ++matrix) this->add_blocks(matrix, {starts_[matrix], starts_[matrix + 1]});
    this->rows_.resize(live * choices);
    for (int row = 0; row < live; ++row) {
      for (int i = 0; i < choices; ++i) {
        const int matrix = args_.chosen[row][i];
        if (matrix != kNoMatrix) this->rows_[starts_[matrix]++] = {args_.input.at(row, i), args_.out.at(row, i)};
      }
    }
  }

  const GroupedLinearArgs args_;
  std::vector<int> starts_;
};

}  // namespace surefoot::SUREFOOT_ISA
