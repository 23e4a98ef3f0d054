#include "ops/lora.h"

#include <utility>
#include <vector>

#include "gemm/microkernel.h"
#include "runtime/kernel.h"

namespace surefoot::SUREFOOT_ISA {
namespace {

void token_requests(const TokenRequestsArgs& args) {
  for (int entry = 0; entry < args.step.request_rows.size; ++entry) {
    const Sequence sequence = args.step.at(entry, INT32_MAX);
    for (int token = sequence.tokens.begin; token < sequence.tokens.end; ++token) args.out[token] = sequence.row;
  }
}

// Memory is read fastest in order, and the loops below jump from line to line. So they fetch what the next loop reads.
class Prefetcher {
 public:
  Prefetcher() = default;
  Prefetcher(const void* first, size_t bytes) : next_(static_cast<const char*>(first)), end_(next_ + bytes) {}

  Prefetcher in_steps(int steps) const {
    Prefetcher paced = *this;
    paced.step_ = (end_ - next_) / std::max(steps, 1);
    return paced;
  }

  SUREFOOT_INLINE void step() {
    for (owed_ += step_; owed_ > 0; owed_ -= kLineBytes, next_ += kLineBytes) __builtin_prefetch(next_, 0, 3);
  }

 private:
  const char* next_ = nullptr;
  const char* end_ = nullptr;
  ptrdiff_t step_ = 0;
  ptrdiff_t owed_ = 0;
};

// A tile is a few rows that share their matrices, and so one read of them. With enough tiles, a task is a run of them.
// With few, threads share each one's lines of A, and then in a second phase its columns of B.
template <class Element>
class Lora final : public Kernel {
 public:
  explicit Lora(const LoraArgs& args) : args_(args), tile_floats_(kMostRows * args.lora_a.lines) {}

  int plan(int threads) override {
    list_rows();
    std::sort(rows_.begin(), rows_.end(), [](const Row& a, const Row& b) { return a.place < b.place; });
    tiles_.clear();
    int rank = 0;
    for (int row = 0; row < static_cast<int>(rows_.size()); ++row) {
      const bool joins = row > 0 && rows_[row].place == rows_[row - 1].place && tiles_.back().size() < kMostRows;
      if (!joins) tiles_.push_back({row, row});
      ++tiles_.back().end;
      rank = std::max(rank, rows_[row].rank);
    }
    const int tiles = static_cast<int>(tiles_.size());
    if (tiles == 0) return 0;
    parts_ = std::min(threads / tiles, rank * (args_.input.columns + args_.out.columns) / kFewestPartWeights);
    phase_ = parts_ > 1 ? kShrink : kWhole;
    if (phase_ == kWhole) return tasks_ = std::max(std::min(tiles, threads), tiles / kTaskTiles);
    shrunk_.resize(tiles * tile_floats_);
    return tasks_ = tiles * parts_;
  }

  int plan_next(int) override { return std::exchange(phase_, kExpand) == kShrink ? tasks_ : 0; }

  void run(int task, Scratch& scratch) const override {
    if (phase_ != kWhole) return run_part(task / parts_, task % parts_);
    float* shrunk = scratch.take<float>(tile_floats_);
    const Range own = share(static_cast<int>(tiles_.size()), tasks_, task);
    const auto is_new = [&](int tile) {
      return tile < own.end && (tile == own.begin || first_row(tile).place != first_row(tile - 1).place);
    };
    lines_of_a(own.begin, {0, first_row(own.begin).rank}).in_steps(1).step();
    for (int tile = own.begin; tile < own.end; ++tile) {
      const Row* rows = &first_row(tile);
      const Prefetcher b = is_new(tile) ? lines_of(args_.lora_b, *rows, {0, rows->rank}) : Prefetcher();
      const Prefetcher a = is_new(tile + 1) ? lines_of_a(tile + 1, {0, first_row(tile + 1).rank}) : Prefetcher();
      with_tile_shape<kMostRows>(tiles_[tile].size(), 1, [&]<int Rows, int> {
        shrink<Rows>(rows, {0, rows->rank}, shrunk, b);
        expand<Rows>(rows, {0, args_.out.columns}, shrunk, a);
      });
    }
  }

 private:
  enum Phase { kWhole, kShrink, kExpand };
  static constexpr int kMostRows = 4;
  static constexpr int kWidth = kTileVecs >= 16 ? 4 : 1;  // Of a tile: lines of A, or vectors of B.
  static constexpr int kTaskTiles = 8;
  static constexpr int kFewestPartWeights = 1 << 15;

  struct Row {
    int place;  // In the stack.
    int rank;
    int token;  // If there is no input.
    const float* input;
    float* out;
  };

  void list_rows() {
    rows_.clear();
    const int live = args_.live.read(), matrices = args_.lora_ranks.columns;
    for (int row = 0; row < live; ++row) {
      const int slot = args_.slots.at("the request row", args_.requests[row]);
      for (int part = 0; part < args_.out.count && slot >= 0; ++part) {
        const int index = args_.chosen.data ? args_.chosen[row][part] : 0;
        const int matrix = args_.input.data ? checked("the chosen matrix", index, matrices) : 0;
        const int token = args_.input.data ? 0 : checked("the token id", index, args_.lora_a.width);
        const int rank =
            checked("the LoRA rank", args_.lora_ranks.at("the LoRA slot", slot)[matrix], args_.lora_a.lines + 1);
        if (rank > 0)
          rows_.push_back({slot * matrices + matrix, rank, token, args_.input.at(row, part), args_.out.at(row, part)});
      }
    }
  }

  const Row& first_row(int tile) const { return rows_[tiles_[tile].begin]; }

  static Prefetcher lines_of(const LoraWeights& weights, const Row& row, Range lines) {
    return {weights.line<Element>(row.place, lines.begin), sizeof(Element) * lines.size() * weights.width};
  }

  // An embedding reads only one element of each.
  Prefetcher lines_of_a(int tile, Range lines) const {
    return args_.input.data ? lines_of(args_.lora_a, first_row(tile), lines) : Prefetcher();
  }

  void run_part(int tile, int part) const {
    const Row* rows = &first_row(tile);
    float* shrunk = &shrunk_[tile * tile_floats_];
    const Range lines = share(rows->rank, parts_, part);
    const Range vectors = share(ceil_div(args_.out.columns, kLanes), parts_, part);
    const Range columns = {vectors.begin * kLanes, std::min(vectors.end * kLanes, args_.out.columns)};
    with_tile_shape<kMostRows>(tiles_[tile].size(), 1, [&]<int Rows, int> {
      phase_ == kShrink ? shrink<Rows>(rows, lines, shrunk, {}) : expand<Rows>(rows, columns, shrunk, {});
    });
  }

  // Into [rank][kMostRows].
  template <int Rows>
  void shrink(const Row* rows, Range own, float* shrunk, const Prefetcher& later) const {
    const int inputs = args_.input.columns, whole = inputs / kLanes * kLanes;
    Prefetcher ahead = later.in_steps(ceil_div(own.size(), kWidth) * (whole / kLanes));
    alignas(kLineBytes) float tails[Rows][kLanes] = {};
    if (whole < inputs) {
      for (int row = 0; row < Rows; ++row) store(tails[row], load(rows[row].input + whole, inputs - whole));
    }
    for (int first = own.begin; first < own.end; first += kWidth) {
      const Element* lines[kWidth];
      for (int i = 0; i < kWidth; ++i)
        lines[i] = args_.lora_a.line<Element>(rows->place, std::min(first + i, own.end - 1));
      MicroKernel<Rows, kWidth> tile(nullptr, 0);
      const auto add = [&](int column, auto input_of) __attribute__((always_inline)) {
        SUREFOOT_UNROLL
        for (int i = 0; i < kWidth; ++i) {
          const Vec weights = load(lines[i] + column);
          SUREFOOT_UNROLL
          for (int row = 0; row < Rows; ++row) tile.acc[row][i] = fma(load(input_of(row)), weights, tile.acc[row][i]);
        }
      };
      for (int column = 0; column < whole; column += kLanes) {
        ahead.step();
        add(column, [&](int row) { return rows[row].input + column; });
      }
      if (whole < inputs) add(whole, [&](int row) { return tails[row]; });
      alignas(kLineBytes) float sums[Rows][kWidth * kLanes];
      tile.save(sums[0], kWidth * kLanes);
      for (int i = 0; i < std::min(kWidth, own.end - first); ++i) {
        for (int row = 0; row < Rows; ++row) {
          shrunk[(first + i) * kMostRows + row] =
              inputs ? sum_lanes(load(sums[row] + i * kLanes)) : widen(lines[i][rows[row].token]);
        }
      }
    }
  }

  template <int Rows>
  void expand(const Row* rows, Range columns, const float* shrunk, const Prefetcher& later) const {
    constexpr int kColumns = kWidth * kLanes;
    Prefetcher ahead = later.in_steps(ceil_div(columns.size(), kColumns) * rows->rank);
    int column = columns.begin;
    for (; column + kColumns <= columns.end; column += kColumns)
      expand<Rows, kWidth>(rows, column, kLanes, shrunk, ahead);
    for (Prefetcher none; column < columns.end; column += kLanes)
      expand<Rows, 1>(rows, column, columns.end - column, shrunk, none);
  }

  // `count` is of each vector's columns.
  template <int Rows, int Width>
  SUREFOOT_INLINE void expand(const Row* rows, int column, int count, const float* shrunk, Prefetcher& ahead) const {
    MicroKernel<Rows, Width> tile(nullptr, 0);
    const Element* weights = args_.lora_b.line<Element>(rows->place, 0) + column;
    for (int line = 0; line < rows->rank; ++line, weights += args_.lora_b.width) {
      ahead.step();
      tile.add(shrunk + line * kMostRows, 1, [&](int i) { return load(weights + i * kLanes); });
    }
    SUREFOOT_UNROLL
    for (int row = 0; row < Rows; ++row) {
      SUREFOOT_UNROLL
      for (int i = 0; i < Width; ++i) {
        float* out = rows[row].out + column + i * kLanes;
        store(out, load(out, count) + tile.acc[row][i], count);
      }
    }
  }

  const LoraArgs args_;
  const int tile_floats_;
  std::vector<Row> rows_;
  std::vector<Range> tiles_;
  mutable std::vector<float> shrunk_;  // Between the two phases.
  int parts_ = 0;
  int tasks_ = 0;
  Phase phase_ = kWhole;
};

}  // namespace

KernelPtr make_token_requests(const TokenRequestsArgs& args) { return single_task<token_requests>(args); }

KernelPtr make_lora(const LoraArgs& args) {
  return with_element_type(args.lora_a.dtype,
                           [&]<class Element>(Element) -> KernelPtr { return std::make_unique<Lora<Element>>(args); });
}

}  // namespace surefoot::SUREFOOT_ISA
