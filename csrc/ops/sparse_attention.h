// The arguments of the kernels of attention over a window and summaries. backends/ops/summaries.py describes each.
#pragma once

#include <vector>

#include "ops/linear_attention.h"
#include "ops/mla.h"

namespace surefoot {

struct BatchToken {
  Sequence sequence;
  int index;

  int position() const { return sequence.position + index - sequence.tokens.begin; }
};

// A kernel keeps the list between runs, for its memory.
inline void list_tokens(const RaggedBatch& step, int table_rows, std::vector<BatchToken>& tokens) {
  tokens.clear();
  for (int entry = 0; entry < step.request_rows.size; ++entry) {
    const Sequence sequence = step.at(entry, table_rows);
    for (int index = sequence.tokens.begin; index < sequence.tokens.end; ++index) tokens.push_back({sequence, index});
  }
}

// A row for each position of a request: this step's from `rows`, and older ones from its ring in `recent`.
struct RingBuffer {
  Matrix<float> rows;
  Slices<float> recent;

  int ring() const { return recent.columns / rows.columns; }
  float* kept(const Sequence& sequence, int position) const {
    return recent.at(sequence.row, 0) + ptrdiff_t{position % ring()} * rows.columns;
  }
  const float* at(const Sequence& sequence, int position) const {
    return position < sequence.position ? kept(sequence, position)
                                        : rows[sequence.tokens.begin + position - sequence.position];
  }
};

struct CompressedKV {
  LatentCache cache{};
  int ratio = 0;  // 0 if there are none.
  int block_tokens = 0;
  Matrix<int32_t> block_table;

  int seen_from(int position) const {
    return ratio ? (checked("the position", position, block_table.columns * block_tokens) + 1) / ratio : 0;
  }
  template <class Element>
  Element* entry(int row, int index) const {
    const int last = (index + 1) * ratio - 1;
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

struct CacheWindowArgs {
  RingBuffer history;
  RaggedBatch step;
  LiveRows live;
};

struct CompressKVArgs {
  RingBuffer inputs;
  Matrix<float> bias;
  const float* norm;
  float epsilon;
  Matrix<float> rope_table;
  CompressedKV compressed;
  RaggedBatch step;
};

struct IndexerTopkArgs {
  Slices<float> queries;
  Matrix<float> weights;
  CompressedKV compressed;
  RaggedBatch step;
  Matrix<int32_t> topk_indices;
};

struct SparseAttentionArgs {
  Slices<float> queries;
  RingBuffer window;
  int window_size;
  bool causal;
  CompressedKV compressed;
  Matrix<int32_t> topk_indices;  // May be empty.
  const float* sinks;
  float scale;
  RaggedBatch step;
  Slices<float> out;
};

}  // namespace surefoot
