// out = input × weightᵀ + bias, against one matrix or against those of a stack that each row chooses.
#pragma once

#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "gemm/blocked_gemm.h"
#include "ops/gemm.h"
#include "runtime/work_ranges.h"

namespace surefoot::SUREFOOT_ISA {

// A unit of work is a block of rows that share a matrix, times a few of its panels. A subclass lists the rows.
// `Product` is a BlockedGemm or a ScaledProduct.
template <class Product>
class Gemm : public Kernel {
 public:
  Gemm(const PackedWeight& weight, const float* bias) : weight_(weight), bias_(bias), product_(weight) {}

  int plan(int threads) final {
    blocks_.clear();
    row_tiles_ = most_rows_ = 0;
    list_rows();
    if (blocks_.empty()) return 0;
    unit_panels_ = blocks_.size() == 1 ? Product::tile_panels(most_rows_) : kWidestTile;
    block_units_ = ceil_div(weight_.outputs, unit_panels_ * kPanelWidth);
    const int units = static_cast<int>(blocks_.size()) * block_units_;
    const int64_t lines = int64_t{block_units_} * unit_panels_ * weight_.lines() * row_tiles_;
    const int tasks = static_cast<int>(std::clamp<int64_t>(lines / kFewestTaskLines, 1, std::min(threads, units)));
    ranges_.reset(units, tasks);
    return tasks;
  }

  void run(int task, Scratch& scratch) const final {
    const auto room = product_.take_room(most_rows_, scratch);
    const Block* packed = nullptr;
    ranges_.for_each(task, [&](int unit) {
      const Block& block = blocks_[unit / block_units_];
      const std::span rows(&rows_[block.rows.begin], block.rows.size());
      const int panel = unit % block_units_ * unit_panels_;
      if (std::exchange(packed, &block) != &block) product_.pack_activations(rows, room);
      product_.multiply(block.matrix, rows, {panel, panel + unit_panels_}, bias_, room);
    });
  }

 protected:
  // Fills `rows_`, and calls `add_blocks` for each run of them.
  virtual void list_rows() = 0;

  void add_blocks(int matrix, Range rows) {
    const int tiles = ceil_div(rows.size(), Product::kTileRows), blocks = ceil_div(rows.size(), kBlockRows);
    row_tiles_ += tiles;
    for (int block = 0; block < blocks; ++block) {
      const Range own = share(tiles, blocks, block);
      blocks_.push_back({matrix,
                         {rows.begin + own.begin * Product::kTileRows,
                          std::min(rows.end, rows.begin + own.end * Product::kTileRows)}});
      most_rows_ = std::max(most_rows_, blocks_.back().rows.size());
    }
  }

  std::vector<RowEnds> rows_;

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
  const Product product_;
  std::vector<Block> blocks_;
  int row_tiles_ = 0;
  int most_rows_ = 0;
  int unit_panels_ = 0;
  int block_units_ = 0;
  mutable WorkRanges ranges_;
};

template <class Product>
class Linear final : public Gemm<Product> {
 public:
  explicit Linear(const LinearArgs& args) : Gemm<Product>(args.weight, args.bias), args_(args) {}

 private:
  void list_rows() override {
    const int live = args_.live.read();
    this->rows_.resize(live);
    for (int row = 0; row < live; ++row) this->rows_[row] = {args_.input[row], args_.out[row]};
    this->add_blocks(0, {0, live});
  }

  const LinearArgs args_;
};

template <class Product>
class GroupedGemm final : public Gemm<Product> {
 public:
  explicit GroupedGemm(const GroupedGemmArgs& args) : Gemm<Product>(args.weight, nullptr), args_(args) {}

 private:
  // A counting sort by matrix, so that each is read once, and only if some row chose it.
  void list_rows() override {
    const int live = args_.live.read(), choices = args_.chosen.columns, matrices = args_.weight.matrices;
    starts_.assign(matrices + 1, 0);
    for (int row = 0; row < live; ++row) {
      for (const int matrix : std::span(args_.chosen[row], choices)) {
        ++starts_[1 + checked("the chosen matrix", matrix, matrices)];
      }
    }
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    for (int matrix = 0; matrix < matrices; ++matrix) this->add_blocks(matrix, {starts_[matrix], starts_[matrix + 1]});
    this->rows_.resize(live * choices);
    for (int row = 0; row < live; ++row) {
      for (int i = 0; i < choices; ++i) {
        this->rows_[starts_[args_.chosen[row][i]]++] = {args_.input.at(row, i), args_.out.at(row, i)};
      }
    }
  }

  const GroupedGemmArgs args_;
  std::vector<int> starts_;
};

}  // namespace surefoot::SUREFOOT_ISA
