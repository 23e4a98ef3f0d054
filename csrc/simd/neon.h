#pragma once

#include <arm_neon.h>

#include "simd/float16.h"

namespace surefoot::SUREFOOT_ISA {

using Register = float32x4_t;
constexpr int kTileVecs = 6;

inline Register broadcast(float value) { return vdupq_n_f32(value); }

inline Register multiply_add(Register a, Register b, Register c) { return vfmaq_f32(c, a, b); }

inline Register load_widened(const BFloat16* from) {
  return vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(&from->bits), 16));
}

inline Register load_widened(const Float16* from) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(&from->bits))); }

using ByteTable = uint8x16_t;

inline Register look_up_bytes(Register indices, ByteTable table) {
  return (Register)vqtbl1q_u8(table, (ByteTable)indices);
}

// The rest serves quantized weights, as simd/integers.h describes.
#define SUREFOOT_INTEGERS

using Integers = int32x4_t;
using Pairs = int16x8_t;

inline int32_t largest_lane(Integers a) { return vmaxvq_s32(a); }

inline int32_t lane_sum(Integers a) { return vaddvq_s32(a); }

inline void store_bytes(int8_t* to, Integers a) {
  const int16x4_t halves = vmovn_s32(a);
  const int8x8_t bytes = vmovn_s16(vcombine_s16(halves, halves));
  __builtin_memcpy(to, &bytes, 4);
}

inline Pairs byte_pairs(Integers weights, Integers inputs) {
  const int8x16_t a = vreinterpretq_s8_s32(weights), b = vreinterpretq_s8_s32(inputs);
  return vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
}

inline Integers add_nibble_pairs(Integers weights, Integers inputs, Integers sums) {
  return (Integers)((Pairs)sums + byte_pairs(weights, inputs));
}

inline Integers add_pairs(Pairs pairs, Integers sums) { return vpadalq_s16(sums, pairs); }

inline Integers widen_pairs(Pairs pairs) { return vpaddlq_s16(pairs); }

}  // namespace surefoot::SUREFOOT_ISA
