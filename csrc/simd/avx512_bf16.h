#pragma once

#include "simd/avx512.h"

#define SUREFOOT_BF16_DOT

namespace surefoot::SUREFOOT_ISA {

// Adds to each lane of `sums` the two products of the pairs of bfloat16 that `a` and `b` hold in that lane.
inline Register dot_pairs(Register a, Register b, Register sums) {
  return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
}

// Rounds 32 floats to bfloat16, in order.
inline Register narrow_to_pairs(Register first, Register second) {
  return (Register)_mm512_cvtne2ps_pbh(second, first);
}

// By the low four bits of each half of each lane. The table's entries are the low halves of its lanes.
inline Register look_up_pairs(Indices indices, Indices table) {
  const __m512i twice = _mm512_broadcast_i64x4(_mm512_cvtepi32_epi16((__m512i)table));
  return (Register)_mm512_permutexvar_epi16((__m512i)indices, twice);
}

}  // namespace surefoot::SUREFOOT_ISA
