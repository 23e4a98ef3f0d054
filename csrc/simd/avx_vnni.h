// Serves only quantized weights, as simd/integers.h describes.
#pragma once

#include "simd/avx2.h"

#define SUREFOOT_QUAD_DOT

namespace surefoot::SUREFOOT_ISA {

constexpr bool kDotTakesUnsigned = true;

// Given the intrinsic, GCC moves sums between registers.
inline Integers dot_quads(Integers weights, Integers inputs, Integers sums) {
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(inputs));
  return sums;
}

}  // namespace surefoot::SUREFOOT_ISA
