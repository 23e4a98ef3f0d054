// The arguments of the kernels of latent attention. backends/ops/latent.py says what each computes.
#pragma once

#include "runtime/views.h"
#include "simd/dtype.h"

namespace surefoot {

// [blocks][block_size][width rounded up to 16]. A token's entry is its latent, then its rotated key.
struct LatentCache {
  void* entries;
  Dtype dtype;
  int blocks;
  int block_size;
  int width;

  int stride() const { return round_up(width, kPanelWidth); }
  template <class Element>
  Element* entry(int block, int token) const {
    const ptrdiff_t slot = ptrdiff_t{checked("the cache block", block, blocks)} * block_size + token;
    return static_cast<Element*>(entries) + slot * stride();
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
  Column<int32_t> request_rows;
  Column<int32_t> query_starts;
  Column<int32_t> positions;
  Matrix<int32_t> block_table;
  float scale;
  Slices<float> out;
};

}  // namespace surefoot
