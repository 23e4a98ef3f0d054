#pragma once

#include <arm_neon.h>

#include "simd/narrow.h"

namespace surefoot::SUREFOOT_ISA {

using Register = float32x4_t;
constexpr int kTileVecs = 6;

inline Register broadcast(float value) { return vdupq_n_f32(value); }

inline Register multiply_add(Register a, Register b, Register c) { return vfmaq_f32(c, a, b); }

inline Register load_widened(const BFloat16* from) {
  return vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(&from->bits), 16));
}

inline Register load_widened(const Float16* from) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(&from->bits))); }

}  // namespace surefoot::SUREFOOT_ISA
