// Multi-head latent attention, always in its absorbed form: all heads share one cached entry for each token.
#pragma once

#include "ops/input_batch.h"
#include "simd/float16.h"

namespace surefoot {

// [blocks][block_size][width rounded up to 16]. With MLA an entry is a token's latent, then its rotated key.
struct LatentCache {
  void* entries;
  Dtype dtype;
  int blocks;
  int block_size;
  int width;
  BFloat16* scales = nullptr;  // One for each slot, if the entries are FP8. Only MLA takes those.

  int stride() const { return round_up(width, kLanes); }
  template <class Element>
  Element* entry(int block, int token) const {
    const ptrdiff_t slot = ptrdiff_t{checked("the cache block", block, blocks)} * block_size + token;
    return static_cast<Element*>(entries) + slot * stride();
  }

  void write(int slot, const float* row) const {
    with_element_type(dtype, [&]<class Element>(Element) {
      std::transform(row, row + width, in_slot<Element>(slot), [](float value) { return narrow<Element>(value); });
    });
  }

  void read(int slot, float* row, bool add) const {
    with_element_type(dtype, [&]<class Element>(Element) {
      const Element* from = in_slot<Element>(slot);
      for (int i = 0; i < width; ++i) row[i] = add ? row[i] + widen(from[i]) : widen(from[i]);
    });
  }

  template <class Element>
  Element* in_slot(int slot) const {
    checked("the cache slot", slot, INT32_MAX);
    return entry<Element>(slot / block_size, slot % block_size);
  }
};

struct MlaRopeCacheArgs {
  Slices<float> queries;
  Matrix<float> entries;
  Matrix<float> rope_table;  // May be empty.
  bool pairs;
  Column<int32_t> positions;
  Column<int32_t> slots;
  LatentCache cache;
  LiveRows live;
};

struct MlaAttentionArgs {
  Slices<float> absorbed;
  Slices<float> rotated;
  LatentCache cache;
  RaggedBatch step;
  Matrix<int32_t> block_table;
  float scale;
  Slices<float> out;
};

}  // namespace surefoot
