// Turns rows of 32-bit lanes into columns.
#pragma once

#include <utility>

#include "simd/vec.h"

namespace surefoot::SUREFOOT_ISA {

// The lanes of `a` and `b` from `First` on, by turns. Compilers make a shuffle of this.
template <int First, int... Lanes>
SUREFOOT_INLINE Register interleave(Register a, Register b, std::integer_sequence<int, Lanes...>) {
  return Register{(Lanes % 2 ? b[First + Lanes / 2] : a[First + Lanes / 2])...};
}

// Writes [16][16] to `columns`, from the 16 rows that `register_at(row, first_lane)` reads.
template <class RegisterAt>
SUREFOOT_INLINE void transpose(RegisterAt register_at, void* columns) {
  constexpr int kHalf = kRegisterLanes / 2;
  constexpr auto lanes = std::make_integer_sequence<int, kRegisterLanes>{};
  for (int row = 0; row < kLanes; row += kRegisterLanes) {
    for (int column = 0; column < kLanes; column += kRegisterLanes) {
      Register square[kRegisterLanes], next[kRegisterLanes];
      SUREFOOT_UNROLL
      for (int i = 0; i < kRegisterLanes; ++i) square[i] = register_at(row + i, column);
      // Each round moves one bit of the row's number into the lane's.
      SUREFOOT_UNROLL
      for (int round = 1; round < kRegisterLanes; round *= 2) {
        SUREFOOT_UNROLL
        for (int i = 0; i < kHalf; ++i) {
          next[2 * i] = interleave<0>(square[i], square[i + kHalf], lanes);
          next[2 * i + 1] = interleave<kHalf>(square[i], square[i + kHalf], lanes);
        }
        SUREFOOT_UNROLL
        for (int i = 0; i < kRegisterLanes; ++i) square[i] = next[i];
      }
      SUREFOOT_UNROLL
      for (int i = 0; i < kRegisterLanes; ++i) {
        static_cast<UnalignedRegister*>(columns)[((column + i) * kLanes + row) / kRegisterLanes] = square[i];
      }
    }
  }
}

}  // namespace surefoot::SUREFOOT_ISA
