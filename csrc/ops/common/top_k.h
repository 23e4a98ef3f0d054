#pragma once

#include <algorithm>
#include <span>

#include "runtime/kernel.h"

namespace surefoot {

struct Candidate {
  float score;
  int token;

  // The better comes first, and ties go to the lowest id.
  bool operator<(const Candidate& other) const {
    return score > other.score || (score == other.score && token < other.token);
  }
};

// The best `count` of `size` scores, as a heap with the worst of them in front.
inline std::span<Candidate> top_k_of(const float* scores, int size, int count, Scratch& scratch) {
  const std::span<Candidate> heap(scratch.take<Candidate>(count), count);
  for (int token = 0; token < count; ++token) heap[token] = {scores[token], token};
  std::make_heap(heap.begin(), heap.end());
  for (int token = count; token < size && count > 0; ++token) {
    if (scores[token] <= heap.front().score) continue;
    std::pop_heap(heap.begin(), heap.end());
    heap.back() = {scores[token], token};
    std::push_heap(heap.begin(), heap.end());
  }
  return heap;
}

}  // namespace surefoot
