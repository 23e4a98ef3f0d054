// The k best of some scores, for the sampler, the indexer and the drafters.
#pragma once

#include <algorithm>
#include <span>

#include "runtime/kernel.h"

namespace surefoot {

struct Candidate {
  float score;
  int index;

  // The better comes first, and ties go to the lowest index.
  bool operator<(const Candidate& other) const {
    return score > other.score || (score == other.score && index < other.index);
  }
};

// The best `count` of `size` scores, as a heap with the worst of them in front.
inline std::span<Candidate> find_top_k(const float* scores, int size, int count, Scratch& scratch) {
  const std::span<Candidate> heap(scratch.take<Candidate>(count), count);
  for (int index = 0; index < count; ++index) heap[index] = {scores[index], index};
  std::make_heap(heap.begin(), heap.end());
  for (int index = count; index < size && count > 0; ++index) {
    if (scores[index] <= heap.front().score) continue;
    std::pop_heap(heap.begin(), heap.end());
    heap.back() = {scores[index], index};
    std::push_heap(heap.begin(), heap.end());
  }
  return heap;
}

}  // namespace surefoot
