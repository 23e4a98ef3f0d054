#pragma once

#include <immintrin.h>

#include "simd/float16.h"

namespace surefoot::SUREFOOT_ISA {

using Register = float __attribute__((vector_size(64)));
constexpr int kTileVecs = 24;

inline Register broadcast(float value) { return _mm512_set1_ps(value); }

inline Register multiply_add(Register a, Register b, Register c) { return _mm512_fmadd_ps(a, b, c); }

inline Register load_widened(const BFloat16* from) {
  const __m256i narrow = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(narrow), 16));
}

inline Register load_widened(const Float16* from) {
  return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
}

using ByteTable = uint8_t __attribute__((vector_size(16)));

inline Register look_up_bytes(Register indices, ByteTable table) {
  return (Register)_mm512_shuffle_epi8(_mm512_broadcast_i32x4((__m128i)table), (__m512i)indices);
}

// A register holds a table of 16 floats.
#define SUREFOOT_TABLES

using Indices = uint32_t __attribute__((vector_size(64)));

// Gives each of 16 words a lane.
inline Indices load_words(const char* from) {
  return (Indices)_mm512_cvtepu16_epi32(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
}

// By the low four bits of each lane.
inline Register look_up_floats(Indices indices, Register table) {
  return _mm512_permutexvar_ps((__m512i)indices, table);
}

}  // namespace surefoot::SUREFOOT_ISA
