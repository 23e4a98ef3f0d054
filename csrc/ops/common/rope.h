// Rotates queries and keys by their positions, and writes the cache.
#pragma once

#include "ops/common/rowwise.h"
#include "ops/mla.h"
#include "ops/paged_attention.h"

namespace surefoot::SUREFOOT_ISA {

inline void rotate_halves(float* head, const float* cosines, int half) {
  for (int i = 0; i < half; i += kLanes) {
    const int count = half - i;
    const Vec cosine = load(cosines + i, count), sine = load(cosines + half + i, count);
    const Vec first = load(head + i, count), second = load(head + half + i, count);
    store(head + i, first * cosine - second * sine, count);
    store(head + half + i, second * cosine + first * sine, count);
  }
}

template <class Element>
void rope_cache_row(const RopeCacheArgs& args, int row) {
  const KVCache cache = args.cache;
  const int dim = cache.head_dim;
  const int half = args.rope_table.columns / 2;
  float* values = args.qkv[row] + args.qkv.columns - cache.heads * dim;
  const float* keys = values - cache.heads * dim;
  const float* cosines = args.rope_table.at("the position", args.positions[row]);
  for (float* head = args.qkv[row]; head < values; head += dim) rotate_halves(head, cosines, half);

  if (args.slots[row] < 0) return;
  const int block = checked("the cache block", args.slots[row] / cache.block_size, cache.blocks);
  const int token = args.slots[row] % cache.block_size;
  for (int head = 0; head < cache.heads; ++head) {
    Element* key = static_cast<Element*>(cache.keys) + cache.key_offset(block, head, token);
    Element* value = static_cast<Element*>(cache.values) + cache.value_offset(block, head, token);
    for (int i = 0; i < dim; ++i) key[i * cache.block_size] = narrow<Element>(keys[head * dim + i]);
    for (int i = 0; i < dim; ++i) value[i] = narrow<Element>(values[head * dim + i]);
  }
}

inline void turn_pairs(float* head, const float* cosines, int half, float direction) {
  for (int i = 0; i < half; ++i) {
    const float first = head[2 * i], second = head[2 * i + 1], sine = cosines[half + i] * direction;
    head[2 * i] = first * cosines[i] - second * sine;
    head[2 * i + 1] = second * cosines[i] + first * sine;
  }
}

inline void rotate_pairs(float* head, const float* cosines, int half) { turn_pairs(head, cosines, half, 1); }

template <class Element>
void mla_rope_cache_row(const MlaRopeCacheArgs& args, int row) {
  const LatentCache& cache = args.cache;
  if (args.rope_table.data) {
    const auto rotate = args.pairs ? rotate_pairs : rotate_halves;
    const float* cosines = args.rope_table.at("the position", args.positions[row]);
    const int half = args.queries.columns / 2;
    for (int head = 0; head < args.queries.count; ++head) rotate(args.queries.at(row, head), cosines, half);
    rotate(args.entries[row] + cache.width - 2 * half, cosines, half);
  }

  if (args.slots[row] < 0) return;
  Element* entry = cache.entry<Element>(args.slots[row] / cache.block_size, args.slots[row] % cache.block_size);
  for (int i = 0; i < cache.width; ++i) entry[i] = narrow<Element>(args.entries[row][i]);
}

inline KernelPtr make_rope_cache(const RopeCacheArgs& args) {
  return with_element_type(args.cache.dtype, [&]<class Element>(Element) -> KernelPtr {
    return std::make_unique<Rowwise<RopeCacheArgs, rope_cache_row<Element>>>(args, args.qkv.columns);
  });
}

inline KernelPtr make_mla_rope_cache(const MlaRopeCacheArgs& args) {
  return with_element_type(args.cache.dtype, [&]<class Element>(Element) -> KernelPtr {
    return std::make_unique<Rowwise<MlaRopeCacheArgs, mla_rope_cache_row<Element>>>(
        args, args.cache.width + args.queries.count * args.queries.columns);
  });
}

}  // namespace surefoot::SUREFOOT_ISA
