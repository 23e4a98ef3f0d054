// LoRA: adds to each row the update of its request's adapter.
#pragma once

#include "ops/input_batch.h"
#include "simd/float16.h"

namespace surefoot {

// The A or the B matrices of all slots, as [matrices][lines][width], where the width is a multiple of 16.
struct LoraWeights {
  const void* data;
  Dtype dtype;
  int matrices;
  int lines;
  int width;

  template <class Element>
  const Element* line(int matrix, int index) const {
    return static_cast<const Element*>(data) + (ptrdiff_t{matrix} * lines + index) * width;
  }
};

struct TokenRequestsArgs {
  RaggedBatch step;
  Column<int32_t> out;
};

struct LoraArgs {
  Slices<float> input;  // May be empty.
  LoraWeights lora_a, lora_b;
  Matrix<int32_t> lora_ranks;
  Column<int32_t> requests, slots;
  Matrix<int32_t> chosen;  // May be empty.
  Slices<float> out;
  LiveRows live;
};

}  // namespace surefoot
