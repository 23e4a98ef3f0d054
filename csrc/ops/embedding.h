// The ops that look rows up: by token id, by index, or from the cache of multimodal embeddings.
#pragma once

#include "gemm/packed_weight.h"
#include "ops/input_batch.h"
#include "ops/mla.h"

namespace surefoot {

struct EmbedArgs {
  Column<int32_t> token_ids;
  PackedWeight table;
  Matrix<float> out;
  LiveRows live;
};

struct GatherArgs {
  Matrix<float> source;
  Column<int32_t> indices;
  Matrix<float> out;
  LiveRows live;
};

struct StoreMmEmbeddingsArgs {
  Matrix<float> embeddings;
  Column<int32_t> slots;
  LatentCache cache;
};

struct MergeMmEmbeddingsArgs {
  LatentCache cache;
  RaggedBatch step;
  Column<int32_t> token_ids, slots;
  Column<int32_t> mm_ends;  // For each request, the position from which the placeholder is a token like any other.
  int placeholder;
  Matrix<float> out;
  bool add = false;
};

}  // namespace surefoot
