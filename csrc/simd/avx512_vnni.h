// Serves only quantized weights, as simd/integers.h describes.
#pragma once

#include "simd/avx512.h"

#define SUREFOOT_INTEGERS
#define SUREFOOT_QUAD_DOT

namespace surefoot::SUREFOOT_ISA {

using Integers = int32_t __attribute__((vector_size(64)));
constexpr bool kDotTakesUnsigned = true;

inline int32_t largest_lane(Integers a) { return _mm512_reduce_max_epi32((__m512i)a); }

inline int32_t lane_sum(Integers a) { return _mm512_reduce_add_epi32((__m512i)a); }

inline void store_bytes(int8_t* to, Integers a) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm512_cvtepi32_epi8((__m512i)a));
}

// Given the intrinsic, GCC moves sums between registers.
inline Integers dot_quads(Integers weights, Integers inputs, Integers sums) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs));
  return sums;
}

}  // namespace surefoot::SUREFOOT_ISA
