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

// Kernels run one at a time on the thread that plans them, so all GEMMs can use the same memory.
inline Scratch& planner_scratch() {
  thread_local Scratch scratch;
  scratch.release();
  return scratch;
}

// The GEMM that followed another when that last ran. In a graph it will again, so each task ends by fetching the
// weights with which it will start there. They are never read through this, so they may be gone.
struct Successor {
  const char* weights = nullptr;
  ptrdiff_t unit_bytes = 0;
  int units = 0;
  int slices = 1;

  // Every GEMM tells the one before about itself.
  static void note(const Successor& self, const std::shared_ptr<Successor>& own) {
    thread_local std::shared_ptr<Successor> last;
    if (last) *last = self;
    last = own;
  }

  const char* first_weights(int task) const { return weights + share(units, slices, task % slices).begin * unit_bytes; }
};

// How a weight's inputs are cut into K blocks, and the activations of some rows in them, as [K block][row].
template <class Format>
class KBlocks {
 public:
  using PackedRow = Format::PackedRow;

  explicit KBlocks(const PackedWeight& weight)
      : count(ceil_div(weight.strips(), Format::kBlockInputs / weight.traits.strip_inputs)),
        strips(ceil_div(weight.strips(), count)),
        weight_(weight) {}

  // Fills in the rows `own`.
  void pack_activations(std::span<const GemmRow> rows, Range own, PackedRow* packed) const {
    const int inputs = strips * weight_.traits.strip_inputs;
    for (int row = own.begin; row < own.end; ++row) {
      for (int k = 0, first = 0; k < count; ++k, first += inputs) {
        Format::pack_activations(weight_, rows[row].input + first, std::min(inputs, weight_.inputs - first),
                                 packed[k * rows.size() + row]);
      }
    }
  }

  const int count;
  const int strips;  // In each but the last.

 private:
  const PackedWeight& weight_;
};

// A block of rows times a range of panels, on one thread.
template <class Format>
class BlockedGemm {
  using PackedRow = Format::PackedRow;
  using Tiling = TilingOf<Format::kTileRows>;
  static constexpr bool kDecodes = requires { typename Format::Decoded; };

 public:
  static int tile_panels(int rows) { return std::clamp(Tiling{rows}.width, Format::kLeastWidth, Format::kMostWidth); }

  // `bias` is [matrices][outputs], or null.
  BlockedGemm(const PackedWeight& weight, const KBlocks<Format>& k_blocks, const float* bias, int most_rows,
              Scratch& scratch)
      : weight_(weight),
        bias_(bias),
        strips_(weight.strips()),
        k_blocks_(k_blocks.count),
        block_strips_(k_blocks.strips),
        block_bytes_(block_strips_ * weight.traits.strip_lines() * kLineBytes),
        panel_bytes_(ptrdiff_t{weight.lines()} * kLineBytes),
        acc_(scratch.take<float>(most_rows * kAccStride)) {
    if constexpr (kDecodes) decoded_ = *scratch.take<typename Format::Decoded>(1);
  }

  // These are the rows of every `multiply` until the next call.
  void set_rows(std::span<const GemmRow> rows, const PackedRow* packed) {
    rows_ = rows;
    packed_ = packed;
  }

  // `panels` begins at a multiple of `tile_panels`. `next` is where the weights begin that this thread will need next.
  void multiply(int matrix, Range panels, const char* next) const {
    const int rows = static_cast<int>(rows_.size());
    const Tiling tiling = {.rows = rows, .width = tile_panels(rows)};
    const char* weights = weight_.panel(panels.begin, matrix);
    const float* bias = bias_ ? bias_ + ptrdiff_t{matrix} * weight_.outputs : nullptr;
    for (int panel = panels.begin; panel < panels.end; panel += tiling.width) {
      const Range columns = {panel * kPanelWidth, std::min(weight_.outputs, (panel + tiling.width) * kPanelWidth)};
      const char* const start = std::exchange(weights, weights + tiling.width * panel_bytes_);
      multiply_panels(start, panel + tiling.width < panels.end ? weights : next, tiling, columns, bias);
    }
  }

 private:
  // Memory is read fastest in one run, so the next tile's panels are fetched that way if two tiles fit in the cache.
  static constexpr int kLongestRunBytes = 128 << 10;

  // What to fetch while K block `k` is multiplied.
  Prefetcher::Share prefetch_during(int k, const char* start, const char* next, int width, int line_step) const {
    const auto address = [](const char* weights, ptrdiff_t offset) {
      return reinterpret_cast<uintptr_t>(weights) + offset;
    };
    if (width * panel_bytes_ <= kLongestRunBytes) return {address(next, k * block_bytes_ * width), 0, line_step};
    const int later = k + (Format::kPrefetchBytes ? ceil_div(Format::kPrefetchBytes, width * block_bytes_) : 1);
    return {
        later < k_blocks_ ? address(start, later * block_bytes_) : address(next, (later - k_blocks_) * block_bytes_),
        panel_bytes_, line_step};
  }

  void multiply_panels(const char* start, const char* next, const Tiling& tiling, Range columns,
                       const float* bias) const {
    bool decodes = false;
    if constexpr (kDecodes) decodes = tiling.rows > Format::kDirectRows;
    // The decoding and each tile take equal parts of the prefetching.
    const int line_step = ceil_div(kLineBytes, tiling.count + decodes);
    const int least_height = tiling.rows / tiling.count, taller_tiles = tiling.rows % tiling.count;
    for (int k = 0; k < k_blocks_; ++k) {
      KBlock<PackedRow> block = {
          .rows = packed_ + ptrdiff_t{k} * tiling.rows,
          .lines = {start + k * block_bytes_, panel_bytes_},
          .prefetch = prefetch_during(k, start, next, tiling.width, line_step),
          .decoded = nullptr,
          .strips = std::min(block_strips_, strips_ - k * block_strips_),
          .traits = &weight_.traits,
          .first = k == 0,
          .acc = acc_,
      };
      const int prefetch_bytes =
          block.strips * weight_.traits.strip_lines() * line_step * (block.prefetch.panel_bytes ? 1 : tiling.width);
      if constexpr (kDecodes) {
        if (decodes) {
          Format::decode(block, decoded_);
          block.decoded = decoded_;
          block.prefetch.first += prefetch_bytes;
        }
      }
      for (int tile = 0, row = 0; tile < tiling.count; ++tile) {
        const int height = least_height + (tile < taller_tiles);
        if (k + 1 == k_blocks_) prefetch_outputs(rows_.subspan(row, height), columns);
        Format::multiply(height, tiling.width, block);
        if (k + 1 == k_blocks_) write_out(rows_.subspan(row, height), block.acc, columns, bias);
        row += height;
        block.rows += height;
        block.acc += height * kAccStride;
        block.prefetch.first += prefetch_bytes;
      }
    }
  }

  // Inlined, or the compiler drops the call as one with no effect.
  static SUREFOOT_INLINE void prefetch_outputs(std::span<const GemmRow> rows, Range columns) {
    for (const GemmRow& row : rows) {
      for (int column = columns.begin; column < columns.end; column += kLanes) __builtin_prefetch(row.out + column, 1);
    }
  }

  // A tile at a time, so that the stores drain while the next one is multiplied.
  static SUREFOOT_INLINE void write_out(std::span<const GemmRow> rows, const float* acc, Range columns,
                                        const float* bias) {
    for (const GemmRow& row : rows) {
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
  const int strips_;
  const int k_blocks_;
  const int block_strips_;
  const ptrdiff_t block_bytes_;
  const ptrdiff_t panel_bytes_;
  float* const acc_;
  float* decoded_ = nullptr;
  std::span<const GemmRow> rows_;
  const PackedRow* packed_ = nullptr;
};

// Shares a GEMM between threads. A unit of work is a block of rows that have one matrix, times a few of its panels.
// Each task packs the activations of its own blocks. Where many would pack the same ones, a first phase packs them
// once for all; with two, reading them from the other core costs more than it saves.
// A subclass lists the rows.
template <class Format>
class Gemm : public Kernel {
  using PackedRow = Format::PackedRow;

 public:
  Gemm(const PackedWeight& weight, const float* bias) : weight_(weight), k_blocks_(weight_), bias_(bias) {}

  int plan(int threads) final {
    blocks_.clear();
    row_tiles_ = most_rows_ = 0;
    list_rows();
    if (blocks_.empty()) return 0;
    const int blocks = static_cast<int>(blocks_.size()), rows = static_cast<int>(rows_.size());
    unit_panels_ = blocks == 1 ? BlockedGemm<Format>::tile_panels(most_rows_) : kWidestTile;
    block_units_ = ceil_div(weight_.outputs, unit_panels_ * kPanelWidth);
    const int units = blocks * block_units_;
    const int64_t lines = int64_t{block_units_} * unit_panels_ * weight_.lines() * row_tiles_;
    tasks_ = static_cast<int>(std::clamp<int64_t>(lines / kFewestTaskLines, 1, std::min(threads, units)));
    ranges_.reset(units, tasks_);
    const int64_t activations = int64_t{rows} * weight_.inputs;
    const bool shares = tasks_ > 2 * blocks && activations >= 2 * kFewestTaskActivations;
    // Tasks that share one matrix's activations keep to their own panels, whatever the number of rows.
    slices_ = shares && blocks_.front().matrix == blocks_.back().matrix ? std::min(tasks_, block_units_) : 1;
    const ptrdiff_t unit_bytes = ptrdiff_t{unit_panels_} * weight_.lines() * kLineBytes;
    Successor::note({weight_.panel(0, blocks_[0].matrix), unit_bytes, block_units_, blocks == 1 ? tasks_ : slices_},
                    successor_);
    shared_ = shares ? planner_scratch().take<PackedRow>(size_t{1} * rows * k_blocks_.count) : nullptr;
    packers_ =
        shares ? static_cast<int>(std::min<int64_t>(activations / kFewestTaskActivations, std::min(threads, rows))) : 0;
    return shares ? packers_ : tasks_;
  }

  int plan_next(int) final { return std::exchange(packers_, 0) ? tasks_ : 0; }

  void run(int task, Scratch& scratch) const final {
    if (packers_) return pack_share(share(static_cast<int>(rows_.size()), packers_, task));
    BlockedGemm<Format> gemm(weight_, k_blocks_, bias_, most_rows_, scratch);
    PackedRow* const own = shared_ ? nullptr : scratch.take<PackedRow>(size_t{1} * most_rows_ * k_blocks_.count);
    const Block* last = nullptr;
    const int end = share(static_cast<int>(blocks_.size()) * block_units_, tasks_, task).end;
    const char* const after_all = successor_->first_weights(task);
    ranges_.for_each(task, [&](int unit) {
      const auto [block, panel] = place_of(unit);
      if (std::exchange(last, &block) != &block) {
        if (own) k_blocks_.pack_activations(rows_of(block), {0, block.rows.size()}, own);
        gemm.set_rows(rows_of(block), own ? own : shared_part(block));
      }
      gemm.multiply(block.matrix, {panel, panel + unit_panels_}, unit + 1 == end ? after_all : weights_of(unit + 1));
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
  static constexpr int kFewestTaskActivations = 8192;
  // Enough that reading the weights again for each block costs little. Every height of tile divides it.
  static constexpr int kBlockRows = 96;

  struct Block {
    int matrix;
    Range rows;
  };

  std::span<const GemmRow> rows_of(const Block& block) const {
    return std::span(rows_).subspan(block.rows.begin, block.rows.size());
  }

  PackedRow* shared_part(const Block& block) const { return shared_ + ptrdiff_t{block.rows.begin} * k_blocks_.count; }

  void pack_share(Range rows) const {
    for (const Block& block : blocks_) {
      const int first = block.rows.begin;
      const Range own = {std::max(rows.begin, first) - first, std::min(rows.end, block.rows.end) - first};
      k_blocks_.pack_activations(rows_of(block), own, shared_part(block));
    }
  }

  // A unit's block and first panel. Units go by slice of the panels, then by block, then by panel.
  std::pair<const Block&, int> place_of(int unit) const {
    const int blocks = static_cast<int>(blocks_.size());
    if (blocks == 1) return {blocks_[0], unit * unit_panels_};
    const Range slice = share(block_units_, slices_, ((unit / blocks + 1) * slices_ - 1) / block_units_);
    const int place = unit - slice.begin * blocks;
    return {blocks_[place / slice.size()], (slice.begin + place % slice.size()) * unit_panels_};
  }

  // Past the last unit, it is the first's.
  const char* weights_of(int unit) const {
    const auto [block, panel] = place_of(unit < static_cast<int>(blocks_.size()) * block_units_ ? unit : 0);
    return weight_.panel(panel, block.matrix);
  }

  const std::shared_ptr<Successor> successor_ = std::make_shared<Successor>();
  const PackedWeight weight_;
  const KBlocks<Format> k_blocks_;
  const float* const bias_;

  std::vector<Block> blocks_;
  int row_tiles_ = 0;
  int most_rows_ = 0;
  int unit_panels_ = 0;
  int block_units_ = 0;
  int slices_ = 0;
  int tasks_ = 0;
  int packers_ = 0;  // The tasks of the first phase, while it runs.
  PackedRow* shared_ = nullptr;
  mutable WorkRanges ranges_;
};

}  // namespace surefoot::SUREFOOT_ISA
