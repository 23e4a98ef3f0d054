#pragma once

#include <immintrin.h>

#include "simd/narrow.h"

namespace surefoot::SUREFOOT_ISA {

using Register = float __attribute__((vector_size(32)));
constexpr int kTileVecs = 6;

inline Register broadcast(float value) { return _mm256_set1_ps(value); }

// Given the intrinsic, GCC moves sums between registers, and a full tile has none to spare.
inline Register multiply_add(Register a, Register b, Register c) {
  asm("vfmadd231ps %2, %1, %0" : "+x"(c) : "x"(a), "x"(b));
  return c;
}

inline Register load_widened(const BFloat16* from) {
  const __m128i narrow = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(narrow), 16));
}

inline Register load_widened(const Float16* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}

}  // namespace surefoot::SUREFOOT_ISA
