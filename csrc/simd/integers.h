// Integer dot products. A lane of `Integers` holds a sum, or a quad: four weights or four inputs of a byte each.
//
// An instruction set that defines SUREFOOT_INTEGERS supplies `dot_quads`, which adds the four products of a lane to its
// sum. Failing that, it supplies `byte_pairs` and `add_nibble_pairs`, which add them two by two into 16 bits, and
// `add_pairs`. Nothing is rounded.
#pragma once

#include "simd/vec.h"

#ifdef SUREFOOT_INTEGERS

namespace surefoot::SUREFOOT_ISA {

// The dot product of at most 32 inputs from -127 to 127 and as many weights, each `kZeroPoint` above its value.
// `sums` begins as `start(correction)`, where the correction is -kExcess times the sum of the inputs.
template <int Bits>
struct IntegerDot;

#ifdef SUREFOOT_QUAD_DOT

template <int Bits>
struct IntegerDot {
  static constexpr int kZeroPoint = Bits == 4 ? 8 : kDotTakesUnsigned ? 128 : 0;

  static SUREFOOT_INLINE Integers start(int32_t correction) { return Integers{} + (kZeroPoint ? correction : 0); }
  static SUREFOOT_INLINE Integers add(Integers weights, Integers inputs, Integers sums) {
    return dot_quads(weights, inputs, sums);
  }
  static SUREFOOT_INLINE Integers finish(Integers sums, int32_t) { return sums; }
};

#else

template <>
struct IntegerDot<8> {
  static constexpr int kZeroPoint = 0;

  static SUREFOOT_INLINE Integers start(int32_t) { return Integers{}; }
  static SUREFOOT_INLINE Integers add(Integers weights, Integers inputs, Integers sums) {
    return add_pairs(byte_pairs(weights, inputs), sums);
  }
  static SUREFOOT_INLINE Integers finish(Integers sums, int32_t) { return sums; }
};

// Sixteen products of 15 and 127 fit in 16 bits, so the sums stay in pairs until the end.
template <>
struct IntegerDot<4> {
  static constexpr int kZeroPoint = 8;

  static SUREFOOT_INLINE Integers start(int32_t) { return Integers{}; }
  static SUREFOOT_INLINE Integers add(Integers weights, Integers inputs, Integers sums) {
    return add_nibble_pairs(weights, inputs, sums);
  }
  static SUREFOOT_INLINE Integers finish(Integers sums, int32_t correction) {
    return add_pairs((Pairs)sums, Integers{} + correction);
  }
};

#endif

}  // namespace surefoot::SUREFOOT_ISA

#endif
