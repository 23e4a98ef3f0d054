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

// A row is 32 of bfloat16. The second half of a half row is undefined.
inline __m512i load_row(const BFloat16* from) { return _mm512_loadu_si512(from); }

inline __m512i load_half_row(const BFloat16* from) {
  return _mm512_castsi256_si512(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
}

constexpr Indices kLaneNumbers = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

// Pairs the first or the second half of two rows.
inline Register pair_rows(__m512i upper, __m512i lower, int half) {
  return (Register)_mm512_permutex2var_epi16(upper, (__m512i)((kLaneNumbers + 16 * half) * 0x10001 + 32), lower);
}

// The row's first half goes above its second.
inline Register pair_halves(__m512i row) {
  return (Register)_mm512_permutexvar_epi16((__m512i)(kLaneNumbers * 0x10001 + 16), row);
}

// Writes 16 floats that bfloat16 can hold as 8 pairs, the first of each two in the upper half.
inline void store_as_pairs(float* to, Register floats) {
  const __m512i pairs = _mm512_permutexvar_epi16((__m512i)(kLaneNumbers * 0x40004 + 0x10003), (__m512i)floats);
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm512_castsi512_si256(pairs));
}

// By the low four bits of each half of each lane. The table's entries are the low halves of its lanes.
inline Register look_up_pairs(Indices indices, Indices table) {
  const __m512i twice = _mm512_broadcast_i64x4(_mm512_cvtepi32_epi16((__m512i)table));
  return (Register)_mm512_permutexvar_epi16((__m512i)indices, twice);
}

// 32 of e4m3 as bfloat16, 2^-8 times their values. The subnormal ones come from a table.
inline Register load_e4m3_pairs(const char* from) {
  typedef uint16_t Words __attribute__((vector_size(64)));
  constexpr Words kSubnormal = {0, 0x3700, 0x3780, 0x37c0, 0x3800, 0x3820, 0x3840, 0x3860};
  const __m512i codes = _mm512_cvtepi8_epi16(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
  const __mmask32 subnormal = _mm512_testn_epi16_mask(codes, _mm512_set1_epi16(0x78));
  const Words normal = ((Words)codes << 4 & 0x07f0) | 0x3800;
  const Words magnitudes = (Words)_mm512_mask_permutexvar_epi16((__m512i)normal, subnormal, codes, (__m512i)kSubnormal);
  return (Register)(magnitudes | ((Words)codes & 0x8000));
}

}  // namespace surefoot::SUREFOOT_ISA
