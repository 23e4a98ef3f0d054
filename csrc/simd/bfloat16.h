// Dot products of bfloat16, with the same bits on every instruction set.
//
// A lane holds a pair of bfloat16. AVX-512's instruction adds the product of the upper halves to a float32 sum and then
// that of the lower ones, as two fused multiply-adds would, except that it flushes subnormals. So every factor below
// kLeastFactor counts as zero. Each product is then a multiple of the least normal float, and so is a sum from zero.
#pragma once

#include "simd/vec.h"

namespace surefoot::SUREFOOT_ISA {

constexpr float kLeastFactor = 0x1p-56f;

SUREFOOT_INLINE Register flush_tiny(Register value) {
  return (Register)((RegisterBits)value & 0x7fffffff) < broadcast(kLeastFactor) ? broadcast(0) : value;
}

// Of both halves of each lane.
SUREFOOT_INLINE Register flush_tiny_pairs(Register pairs) {
  typedef int16_t Halves __attribute__((vector_size(sizeof(Register))));
  constexpr int16_t kLeast = std::bit_cast<uint32_t>(kLeastFactor) >> 16;
  return (Register)((Halves)pairs & (((Halves)pairs & 0x7fff) >= kLeast));
}

// The nearest factor, ties to even, still as a float.
SUREFOOT_INLINE Register round_to_factor(Register value) {
  const RegisterBits bits = (RegisterBits)flush_tiny(value);
  return (Register)((value == value ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000) & 0xffff0000);
}

// Exchanges lanes 2i and 2i + 1.
SUREFOOT_INLINE Register swap_neighbours(Register value) {
  typedef uint64_t Both __attribute__((vector_size(sizeof(Register))));
  return (Register)((Both)value << 32 | (Both)value >> 32);
}

SUREFOOT_INLINE Register upper_halves(Register pairs) { return (Register)((RegisterBits)pairs & 0xffff0000); }

SUREFOOT_INLINE Register lower_halves(Register pairs) { return (Register)((RegisterBits)pairs << 16); }

// A term is what one instruction adds to a sum. `store_terms` rounds 32 floats to the factors of their terms, each of
// which takes the room of a float.
#ifdef SUREFOOT_BF16_DOT

constexpr int kPairTerms = 1;

SUREFOOT_INLINE void store_terms(float* to, const Vec& first, const Vec& second) {
  store(to, map([](Register a, Register b) { return narrow_to_pairs(flush_tiny(a), flush_tiny(b)); }, first, second));
}

#else

constexpr int kPairTerms = 2;

SUREFOOT_INLINE void store_terms(float* to, const Vec& first, const Vec& second) {
  const auto terms = [](Register value) { return swap_neighbours(round_to_factor(value)); };
  store(to, map(terms, first));
  store(to + kLanes, map(terms, second));
}

#endif

// `multiply_add`, where the product fits in a float. Rounding it first then changes nothing.
SUREFOOT_INLINE Register add_exact_product(Register a, Register b, Register c) {
#ifdef SUREFOOT_SLOW_FMA
  return a * b + c;
#else
  return multiply_add(a, b, c);
#endif
}

// Pads with zeros to a multiple of 32 values.
inline void pack_terms(const float* values, int count, float* terms) {
  for (int i = 0; i < count; i += 2 * kLanes, terms += kLanes * kPairTerms) {
    const Vec second = count - i > kLanes ? load(values + i + kLanes, count - i - kLanes) : splat(0);
    store_terms(terms, load(values + i, count - i), second);
  }
}

}  // namespace surefoot::SUREFOOT_ISA
