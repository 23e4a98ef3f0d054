// RoPE on one head. A row of the table is `half` cosines and then `half` sines.
#pragma once

#include "simd/vec.h"

namespace surefoot::SUREFOOT_ISA {

// NeoX style.
inline void rotate_halves(float* head, const float* cosines, int half) {
  for (int i = 0; i < half; i += kLanes) {
    const int count = half - i;
    const Vec cosine = load(cosines + i, count), sine = load(cosines + half + i, count);
    const Vec first = load(head + i, count), second = load(head + half + i, count);
    store(head + i, first * cosine - second * sine, count);
    store(head + half + i, second * cosine + first * sine, count);
  }
}

// GPT-J style. A `direction` of -1 undoes the rotation.
inline void rotate_pairs(float* head, const float* cosines, int half, float direction = 1) {
  for (int i = 0; i < half; ++i) {
    const float first = head[2 * i], second = head[2 * i + 1], sine = cosines[half + i] * direction;
    head[2 * i] = first * cosines[i] - second * sine;
    head[2 * i + 1] = second * cosines[i] + first * sine;
  }
}

}  // namespace surefoot::SUREFOOT_ISA
