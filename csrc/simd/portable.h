// What an instruction set supplies to simd/vec.h. This one needs only the compiler's generic vectors.
#pragma once

#include <algorithm>

#include "simd/float16.h"

namespace surefoot::SUREFOOT_ISA {

using Register = float __attribute__((vector_size(16)));
// How many vectors of 16 sums a tile may hold at once.
constexpr int kTileVecs = 6;

inline Register broadcast(float value) { return Register{value, value, value, value}; }

#if defined(__FP_FAST_FMAF)

inline Register multiply_add(Register a, Register b, Register c) {
  for (int i = 0; i < 4; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}

#else

#define SUREFOOT_SLOW_FMA

// Rounded once, and many times faster than the C library's. The product is exact as a double. The sum is rounded toward
// zero, with its last bit set if it is inexact, so that narrowing it cannot mistake it for a tie.
[[gnu::noinline]] inline Register multiply_add(Register a, Register b, Register c) {
  typedef double Doubles __attribute__((vector_size(16)));
  typedef uint64_t Bits __attribute__((vector_size(16)));
  const auto half = [&](int i) __attribute__((always_inline)) {
    const Doubles product = Doubles{a[i], a[i + 1]} * Doubles{b[i], b[i + 1]}, addend = {c[i], c[i + 1]};
    const Doubles sum = product + addend, taken = sum - product;
    const Doubles error = (product - (sum - taken)) + (addend - taken);
    const Bits inexact = (Bits)((Doubles)((Bits)error << 1 >> 1) > 0) >> 63;
    const Bits too_far = ((Bits)error ^ (Bits)sum) >> 63 & inexact;
    return (Doubles)(((Bits)sum - too_far) | inexact);
  };
  const Doubles low = half(0), high = half(2);
  return Register{float(low[0]), float(low[1]), float(high[0]), float(high[1])};
}

#endif

template <class Narrow>
Register load_widened(const Narrow* from) {
  return Register{widen(from[0]), widen(from[1]), widen(from[2]), widen(from[3])};
}

using ByteTable = uint8_t __attribute__((vector_size(16)));

// Each byte of `indices` is below 16.
[[gnu::noinline]] inline Register look_up_bytes(Register indices, ByteTable table) {
  ByteTable found;
  for (int i = 0; i < 16; ++i) found[i] = table[((ByteTable)indices)[i]];
  return (Register)found;
}

// The rest serves quantized weights, as simd/integers.h describes.
#define SUREFOOT_INTEGERS

using Integers = int32_t __attribute__((vector_size(16)));
using Pairs = int16_t __attribute__((vector_size(16)));

inline int32_t largest_lane(Integers a) { return std::max({a[0], a[1], a[2], a[3]}); }

inline int32_t lane_sum(Integers a) { return a[0] + a[1] + a[2] + a[3]; }

inline void store_bytes(int8_t* to, Integers a) {
  for (int i = 0; i < 4; ++i) to[i] = static_cast<int8_t>(a[i]);
}

inline Pairs byte_pairs(Integers weights, Integers inputs) {
  const Pairs a = (Pairs)weights, b = (Pairs)inputs;
  return (a << 8 >> 8) * (b << 8 >> 8) + (a >> 8) * (b >> 8);
}

inline Integers add_nibble_pairs(Integers weights, Integers inputs, Integers sums) {
  const Pairs a = (Pairs)weights, b = (Pairs)inputs;
  return (Integers)((Pairs)sums + (a & 0xff) * (b << 8 >> 8) + (a >> 8) * (b >> 8));
}

inline Integers widen_pairs(Pairs pairs) { return ((Integers)pairs << 16 >> 16) + ((Integers)pairs >> 16); }

inline Integers add_pairs(Pairs pairs, Integers sums) { return sums + widen_pairs(pairs); }

}  // namespace surefoot::SUREFOOT_ISA
