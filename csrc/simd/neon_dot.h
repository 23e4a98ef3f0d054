// Serves only quantized weights, as simd/integers.h describes.
#pragma once

#include "simd/neon.h"

#define SUREFOOT_QUAD_DOT

namespace surefoot::SUREFOOT_ISA {

constexpr bool kDotTakesUnsigned = false;

inline Integers dot_quads(Integers weights, Integers inputs, Integers sums) {
  return vdotq_s32(sums, vreinterpretq_s8_s32(weights), vreinterpretq_s8_s32(inputs));
}

}  // namespace surefoot::SUREFOOT_ISA
