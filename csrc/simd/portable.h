// What an instruction set supplies to simd/vec.h. This one needs only the compiler's generic vectors.
#pragma once

#include "simd/narrow.h"

namespace surefoot::SUREFOOT_ISA {

using Register = float __attribute__((vector_size(16)));
// How many vectors of 16 sums a tile may hold at once.
constexpr int kTileVecs = 6;

inline Register broadcast(float value) { return Register{value, value, value, value}; }

// Rounded twice: without the instruction, a fused one is a library call.
inline Register multiply_add(Register a, Register b, Register c) { return a * b + c; }

template <class Narrow>
Register load_widened(const Narrow* from) {
  return Register{widen(from[0]), widen(from[1]), widen(from[2]), widen(from[3])};
}

}  // namespace surefoot::SUREFOOT_ISA
