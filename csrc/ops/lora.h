// The arguments of the kernel that applies LoRA adapters. backends/ops/adapters.py says what it computes.
#pragma once

#include "runtime/views.h"
#include "simd/dtype.h"

namespace surefoot {

// [matrices][lines][width], where the width is a multiple of 16.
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

struct LoraArgs {
  Slices<float> input;  // May be empty.
  LoraWeights down, up;
  Matrix<int32_t> ranks;
  Column<int32_t> requests, slots;
  Matrix<int32_t> chosen;  // May be empty.
  Slices<float> out;
  LiveRows live;
};

}  // namespace surefoot
