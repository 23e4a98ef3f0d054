// The paged KV cache: writing it with RoPE, and attention over it.
#pragma once

#include "ops/input_batch.h"
#include "simd/float16.h"

namespace surefoot {

// Keys are [blocks][heads][head_dim][block_size], so that a vector holds 16 tokens.
// Values are [blocks][heads][block_size][head_dim rounded up to 16]. The block size is a multiple of 16.
// An FP8 cache holds bytes, and has scales of [blocks][heads][the keys' and the values'][block_size].
struct KVCache {
  void* keys;
  void* values;
  Dtype dtype;
  int blocks;
  int block_size;
  int heads;
  int head_dim;
  BFloat16* scales = nullptr;

  int value_width() const { return round_up(head_dim, kLanes); }
  ptrdiff_t key_offset(int block, int head, int token) const {
    return (ptrdiff_t{block} * heads + head) * head_dim * block_size + token;
  }
  ptrdiff_t value_offset(int block, int head, int token) const {
    return ((ptrdiff_t{block} * heads + head) * block_size + token) * value_width();
  }
  BFloat16* key_scale(int block, int head, int token) const {
    return scales + (ptrdiff_t{block} * heads + head) * 2 * block_size + token;
  }
};

struct RopeArgs {
  Slices<float> heads;
  Matrix<float> rope_table;
  Column<int32_t> positions;
  LiveRows live;
};

// The weights of each head's RMS norm. Heads whose weight is null are left as they are.
struct HeadNorms {
  const float* queries = nullptr;
  const float* keys = nullptr;
  const float* values = nullptr;
  float epsilon = 0;
};

struct RopeCacheArgs {
  Matrix<float> qkv;
  Matrix<float> rope_table;
  Column<int32_t> positions;
  Column<int32_t> slots;
  KVCache cache;
  LiveRows live;
  HeadNorms norms = {};
};

struct RelativeBias {
  Matrix<float> states;
  Matrix<float> profiles;  // With no rows, there is no bias.
  float log_floor = 1;
  float log_alpha = 0;

  int rank() const { return profiles.rows; }
  int extent() const { return profiles.columns; }
};

struct PagedAttentionArgs {
  Matrix<float> queries;
  KVCache cache;
  RaggedBatch step;
  Matrix<int32_t> block_table;
  float scale;
  bool causal;  // If not, a query sees up to the last token of its request in this step.
  int window;   // If positive, a query sees only keys less than this far from it.
  Matrix<float> out;
  RelativeBias bias = {};
  const float* sinks = nullptr;    // For each query head, a score that takes part in the softmax and has no value.
  Column<int32_t> last_keys = {};  // If given, the position of the last key that each token sees, whatever the window.
};

}  // namespace surefoot
