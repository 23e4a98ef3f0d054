// The arguments of the kernels of attention over a window and summaries. backends/ops/summaries.py describes each.
#pragma once

#include <vector>

#include "ops/linear_attention.h"
#include "ops/mla.h"

namespace surefoot {

struct StepToken {
  Stretch stretch;
  int index;

  int position() const { return stretch.position + index - stretch.tokens.begin; }
};

// A kernel keeps the list between runs, for its memory.
inline void list_tokens(const Stretches& step, int table_rows, std::vector<StepToken>& tokens) {
  tokens.clear();
  for (int entry = 0; entry < step.request_rows.size; ++entry) {
    const Stretch stretch = step.at(entry, table_rows);
    for (int index = stretch.tokens.begin; index < stretch.tokens.end; ++index) tokens.push_back({stretch, index});
  }
}

// A row for each position of a request: this step's from `rows`, and older ones from its ring in `recent`.
struct History {
  Matrix<float> rows;
  Slices<float> recent;

  int ring() const { return recent.columns / rows.columns; }
  float* kept(const Stretch& stretch, int position) const {
    return recent.at(stretch.row, 0) + ptrdiff_t{position % ring()} * rows.columns;
  }
  const float* at(const Stretch& stretch, int position) const {
    return position < stretch.position ? kept(stretch, position)
                                       : rows[stretch.tokens.begin + position - stretch.position];
  }
};

struct Summaries {
  LatentCache cache{};
  int ratio = 0;  // 0 if there are none.
  int block_tokens = 0;
  Matrix<int32_t> block_table;

  int seen_from(int position) const {
    return ratio ? (checked("the position", position, block_table.columns * block_tokens) + 1) / ratio : 0;
  }
  template <class Element>
  Element* entry(int row, int summary) const {
    const int last = (summary + 1) * ratio - 1;
    return cache.entry<Element>(block_table.at("the request row", row)[last / block_tokens],
                                last % block_tokens / ratio);
  }
};

struct RotatePairsArgs {
  Slices<float> heads;
  Matrix<float> rope_table;
  bool backwards;
  Column<int32_t> positions;
  LiveRows live;
};

struct RememberArgs {
  History history;
  Stretches step;
  LiveRows live;
};

struct SummarizeArgs {
  History inputs;
  Matrix<float> bias;
  const float* norm;
  float epsilon;
  Matrix<float> rope_table;
  Summaries summaries;
  Stretches step;
};

struct PickSummariesArgs {
  Slices<float> queries;
  Matrix<float> weights;
  Summaries summaries;
  Stretches step;
  Matrix<int32_t> picks;
};

struct SparseAttentionArgs {
  Slices<float> queries;
  History window;
  int window_size;
  bool causal;
  Summaries summaries;
  Matrix<int32_t> picks;  // May be empty.
  const float* sinks;
  float scale;
  Stretches step;
  Slices<float> out;
};

}  // namespace surefoot
