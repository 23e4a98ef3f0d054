// The float types of weights and caches, and the 64-byte lines that both are laid out in.
#pragma once

#include "simd/float16.h"

namespace surefoot {

enum class Dtype { kFloat32, kBFloat16, kFloat16 };

// Calls `function` with a value of the element type that `dtype` names.
template <class Function>
auto with_element_type(Dtype dtype, Function function) {
  if (dtype == Dtype::kBFloat16) return function(BFloat16{});
  if (dtype == Dtype::kFloat16) return function(Float16{});
  return function(float{});
}

constexpr int kPanelWidth = 16;
constexpr int kLineBytes = 64;

}  // namespace surefoot
