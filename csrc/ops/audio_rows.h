// Moves the embeddings of audio into their cache slots, and from there into a step.
#pragma once

#include "ops/linear_attention.h"
#include "ops/mla.h"
#include "runtime/kernel.h"

namespace surefoot {

// Copies a row into a slot, or out of it.
inline void exchange_with_slot(const LatentCache& cache, int slot, float* row, bool into_slot) {
  checked("the cache slot", slot, int64_t{cache.blocks} * cache.block_size);
  with_element_type(cache.dtype, [&]<class Element>(Element) {
    Element* entry = cache.entry<Element>(slot / cache.block_size, slot % cache.block_size);
    if (into_slot) {
      std::transform(row, row + cache.width, entry, narrow<Element>);
    } else {
      std::transform(entry, entry + cache.width, row, [](Element value) { return widen(value); });
    }
  });
}

struct StoreMmEmbeddings final : Kernel {
  Matrix<float> embeddings;
  Column<int32_t> slots;
  LatentCache cache;

  void run(int, Scratch&) const override {
    for (int row = 0; row < slots.size; ++row) {
      if (slots[row] >= 0) exchange_with_slot(cache, slots[row], embeddings[row], true);
    }
  }
};

struct MergeMmEmbeddings final : Kernel {
  LatentCache cache;
  RaggedBatch step;
  Column<int32_t> token_ids, slots, mm_ends;
  int placeholder;
  Matrix<float> out;

  void run(int, Scratch&) const override {
    for (int entry = 0, entries = step.live_entries(); entry < entries; ++entry) {
      const Sequence sequence = step.at(entry, mm_ends.size);
      for (int token = sequence.tokens.begin; token < sequence.tokens.end; ++token) {
        if (step.positions[token] >= mm_ends[sequence.row]) break;
        if (token_ids[token] == placeholder) exchange_with_slot(cache, slots[token], out[token], false);
      }
    }
  }
};

}  // namespace surefoot
