#include "ops/lora.h"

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

// A task is a few rows that share their matrices, and so one read of them.
template <class Element>
class Lora final : public Kernel {
 public:
  explicit Lora(const LoraArgs& args) : args_(args) {}

  int plan(int) override {
    list_rows();
    std::sort(rows_.begin(), rows_.end(), [](const Row& a, const Row& b) { return a.place < b.place; });
    tasks_.clear();
    for (int row = 0; row < static_cast<int>(rows_.size()); ++row) {
      const bool joins = row > 0 && rows_[row].place == rows_[row - 1].place && tasks_.back().size() < kTaskRows;
      if (!joins) tasks_.push_back({row, row});
      ++tasks_.back().end;
    }
    return static_cast<int>(tasks_.size());
  }

  void run(int task, Scratch& scratch) const override {
    const Row* rows = &rows_[tasks_[task].begin];
    if (task == 0 || rows[-1].place != rows->place) {
      fetch(args_.lora_a, *rows, args_.input.columns);
      fetch(args_.lora_b, *rows, args_.out.columns);
    }
    float* shrunk = scratch.take<float>(kTaskRows * (args_.lora_a.lines + kLinesAtOnce));
    with_tile_shape<kTaskRows>(tasks_[task].size(), 1, [&]<int Rows, int> {
      shrink<Rows>(rows, shrunk);
      expand<Rows>(rows, shrunk);
    });
  }

 private:
  static constexpr int kTaskRows = 4;
  static constexpr int kLinesAtOnce = kTileVecs >= 16 ? 4 : 1;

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

  // Memory is read fastest in order, and the loops below jump from line to line.
  static SUREFOOT_INLINE void fetch(const LoraWeights& weights, const Row& row, int columns) {
    const Element* first = weights.line<Element>(row.place, 0);
    const int size = row.rank * round_up(columns, kLanes);
    for (int i = 0; i < size; i += kLineBytes / sizeof(Element)) __builtin_prefetch(first + i, 0, 2);
  }

  // Into [rank][kTaskRows].
  template <int Rows>
  void shrink(const Row* rows, float* shrunk) const {
    const int rank = rows->rank, inputs = args_.input.columns;
    for (int first = 0; first < rank; first += kLinesAtOnce) {
      const Element* lines[kLinesAtOnce];
      for (int i = 0; i < kLinesAtOnce; ++i)
        lines[i] = args_.lora_a.line<Element>(rows->place, std::min(first + i, rank - 1));
      MicroKernel<Rows, kLinesAtOnce> tile(nullptr, 0);
      for (int column = 0; column < inputs; column += kLanes) {
        SUREFOOT_UNROLL
        for (int i = 0; i < kLinesAtOnce; ++i) {
          const Vec weights = load(lines[i] + column);
          SUREFOOT_UNROLL
          for (int row = 0; row < Rows; ++row) {
            tile.acc[row][i] = fma(load(rows[row].input + column, inputs - column), weights, tile.acc[row][i]);
          }
        }
      }
      for (int i = 0; i < kLinesAtOnce; ++i) {
        for (int row = 0; row < Rows; ++row) {
          shrunk[(first + i) * kTaskRows + row] =
              inputs ? sum_lanes(tile.acc[row][i]) : widen(lines[i][rows[row].token]);
        }
      }
    }
  }

  template <int Rows>
  void expand(const Row* rows, const float* shrunk) const {
    const int outputs = args_.out.columns;
    for (int column = 0; column < outputs; column += kLanes) {
      MicroKernel<Rows, 1> tile(nullptr, 0);
      const Element* weights = args_.lora_b.line<Element>(rows->place, 0) + column;
      for (int line = 0; line < rows->rank; ++line, weights += args_.lora_b.width) {
        tile.add(shrunk + line * kTaskRows, 1, [&](int) { return load(weights); });
      }
      for (int row = 0; row < Rows; ++row) {
        float* out = rows[row].out + column;
        store(out, load(out, outputs - column) + tile.acc[row][0], outputs - column);
      }
    }
  }

  const LoraArgs args_;
  std::vector<Row> rows_;
  std::vector<Range> tasks_;
};

}  // namespace

KernelPtr make_token_requests(const TokenRequestsArgs& args) { return single_task<token_requests>(args); }

KernelPtr make_lora(const LoraArgs& args) {
  return with_element_type(args.lora_a.dtype,
                           [&]<class Element>(Element) -> KernelPtr { return std::make_unique<Lora<Element>>(args); });
}

}  // namespace surefoot::SUREFOOT_ISA
