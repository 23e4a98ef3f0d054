// Expands the codes of FP8 and MXFP4 weights, without their scales. See PackedWeight for the layout.
//
// A code becomes a float16 by a shift and a mask, which is exact for subnormal codes too, and the processor widens
// that. The exponent keeps its bias, so every value comes out `kUnit` times too small, and its scale makes up for it.
// An instruction set that can look values up in a register gets the same numbers faster that way.
#pragma once

#include "gemm/packed_weight.h"
#include "simd/vec.h"

namespace surefoot::SUREFOOT_ISA {

template <int Bits>
class Codes {
 public:
  static constexpr int kLineInputs = 32 / Bits;

  // The weights of one of a line's inputs.
  static SUREFOOT_INLINE Vec floats(const char* line, int input) {
    const char* run = line + input / kWordInputs * kRunBytes;
    const int shift = input % kWordInputs * Bits;
#ifdef SUREFOOT_TABLES
    if constexpr (Bits == 4) return {look_up_floats(load_words(run) >> shift, kValues)};
#elif defined(SUREFOOT_BYTE_TABLES)
    if constexpr (Bits == 4) {
      // The two bytes of each value as bfloat16.
      constexpr ByteTable kLow = {0, 0, 0x80, 0xc0, 0, 0x40, 0x80, 0xc0, 0, 0, 0x80, 0xc0, 0, 0x40, 0x80, 0xc0};
      constexpr ByteTable kHigh = {0, 0x38, 0x38, 0x38, 0x39, 0x39, 0x39, 0x39,
                                   0, 0xb8, 0xb8, 0xb8, 0xb9, 0xb9, 0xb9, 0xb9};
      const auto half = [&](int index) __attribute__((always_inline)) {
        const RegisterBits both = (RegisterBits)look_up_nibbles(run, index, shift % 8 != 0, kLow, kHigh);
        return (Register)(shift < 8 ? both << 16 : both & 0xffff0000);
      };
      return {half(0), half(1)};
    }
#endif
    typedef uint16_t Words __attribute__((vector_size(kRunBytes)));
    typedef int16_t SignedWords __attribute__((vector_size(kRunBytes)));
    Words words;
    std::memcpy(&words, run, kRunBytes);
    words = (Words)((SignedWords)(words << (16 - Bits - shift)) >> (Bits == 8 ? 1 : 3)) & kHalfMask;
    Float16 halves[kLanes];
    std::memcpy(halves, &words, kRunBytes);
    return load(halves);
  }

#ifdef SUREFOOT_BF16_DOT
  // Those of two inputs, as a pair of bfloat16 in each lane. Every code fits in one.
  static SUREFOOT_INLINE Vec pairs(const char* line, int pair) {
    if constexpr (Bits == 4) {
      const RegisterBits codes = load_words(line + pair / 2 * kRunBytes);
      const RegisterBits values = (RegisterBits)kValues >> 16;
      return {look_up_pairs((codes | codes << 12) >> pair % 2 * 8, values)};
    } else {
      return {load_e4m3_pairs(line + pair * kRunBytes)};
    }
  }
#endif

  // Of one of a strip's groups.
  static SUREFOOT_INLINE Vec scales(const char* strip, int group) {
    // Loading a run as bfloat16 puts its words at the top of the lanes.
    const auto run = [&](int index) { return load(reinterpret_cast<const BFloat16*>(strip + index * kRunBytes)); };
    if constexpr (Bits == 8) {
      return map([](Register low, Register high) { return (Register)((RegisterBits)low >> 16 | (RegisterBits)high); },
                 run(2 * group), run(2 * group + 1)) *
             splat(kUnit);
    } else {
      const int shift = group % 2 ? 0 : 8;
      return map([&](Register both) { return (Register)((RegisterBits)both << shift >> 24 << 23); }, run(group / 2)) *
             splat(kUnit);
    }
  }

 private:
  static constexpr int kWordInputs = 16 / Bits;
  static constexpr int kRunBytes = kLineBytes / 2;
  static constexpr uint16_t kHalfMask = Bits == 8 ? 0xbf80 : 0x8e00;
  static constexpr float kUnit = Bits == 8 ? 0x1p8f : 0x1p14f;
#ifdef SUREFOOT_TABLES
  static constexpr Register kValues =
      Register{0, 0.5f, 1, 1.5f, 2, 3, 4, 6, 0, -0.5f, -1, -1.5f, -2, -3, -4, -6} / kUnit;
#endif
};

}  // namespace surefoot::SUREFOOT_ISA
