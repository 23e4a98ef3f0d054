// DeepSeek-V4's attention: over a sliding window, and over compressed KV from which an indexer may choose.
#pragma once

#include "ops/common/ring_buffer.h"
#include "ops/mla.h"

namespace surefoot {

// An entry for each finished group of `ratio` tokens, in the block of the last of them.
struct CompressedKV {
  LatentCache cache{};
  int ratio = 0;  // 0 if the layer has none.
  int block_tokens = 0;
  Matrix<int32_t> block_table;

  // How many entries a token sees.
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
  RingBuffer window;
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
