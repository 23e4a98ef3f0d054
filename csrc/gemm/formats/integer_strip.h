// How integer weights lie in a strip. A line has one 32-bit word for each output, so a strip is the words of 16
// outputs, transposed as float32 is. Each output has its header's words, and then those of its codes, group by group.
//
// A weight is scale * code + min, or scale * (code - zero). Under a header with neither mins nor zero points, an
// unsigned code stands half its range above its value.
#pragma once

#include "gemm/format.h"

namespace surefoot::SUREFOOT_ISA {

// One register of a line.
SUREFOOT_INLINE RegisterBits words_at(const char* lines, int line) {
  return (RegisterBits) * reinterpret_cast<const UnalignedRegister*>(lines + line * kLineBytes);
}

// The codes of a group. `quad` gives those of inputs 4j to 4j + 3, a byte each.

// A word is a quad of signed bytes.
struct Codes8 {
  static constexpr int kBits = 8, kGroupInputs = 32;
  static constexpr bool kSigned = true;

  static SUREFOOT_INLINE RegisterBits quad(const char* group, int j) { return words_at(group, j); }
};

// A word has a quad in the low halves of its bytes, and the next in the high halves.
template <int GroupInputs>
struct Codes4 {
  static constexpr int kBits = 4, kGroupInputs = GroupInputs;
  static constexpr bool kSigned = false;

  static SUREFOOT_INLINE RegisterBits quad(const char* group, int j) {
    return words_at(group, j / 2) >> j % 2 * 4 & 0x0f0f0f0f;
  }
};

// Four bits choose one of the values of GGUF's IQ4 types.
struct TableCodes {
  static constexpr int kBits = 4, kGroupInputs = 32;
  static constexpr bool kSigned = true;

  static SUREFOOT_INLINE RegisterBits quad(const char* group, int j) {
    typedef int8_t Values __attribute__((vector_size(16)));
    constexpr Values kValues = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
    return (RegisterBits)look_up_bytes((Register)Codes4<32>::quad(group, j), (ByteTable)kValues);
  }
};

// A word of high bits, with those of quad j in the j-th field of its bytes, and then the low four bits as in Codes4.
template <int Bits>
struct SplitCodes {
  static constexpr int kBits = Bits, kGroupInputs = 32 / (Bits - 4);
  static constexpr bool kSigned = false;

  static SUREFOOT_INLINE RegisterBits quad(const char* group, int j) {
    const int shift = j * (Bits - 4) - 4;
    const RegisterBits high = shift < 0 ? words_at(group, 0) << -shift : words_at(group, 0) >> shift;
    return Codes4<kGroupInputs>::quad(group + kLineBytes, j) | (high & ((1u << Bits) - 16) * 0x01010101);
  }
};

using Codes5 = SplitCodes<5>;
using Codes6 = SplitCodes<6>;

// The header of a strip, for as many outputs as a register has lanes.
//
//   kScales          Two scales: a word of two 16-bit ones, the first below, or two words of float32.
//   kScalesAndMins   Those, and a word of two float16 mins.
//   kScalesAndZeros  Those, and a word of two int16 zero points.
//   kScaleAndZero    One word for both groups: a 16-bit scale below an int16 zero point.
//   kKScales         For 256 inputs: a word with a float16, and then an int8 for each group that multiplies it.
//   kKScalesAndMins  For 256 inputs: the first 16 bytes of a block of GGUF's Q4_K.
class StripHeader {
 public:
  SUREFOOT_INLINE StripHeader(const FormatTraits& traits, const char* strip) : traits_(traits), strip_(strip) {}

  // Calls `take(group, scale)` and, if the layout has them, `take_offset(group, min or zero point)`.
  template <class Take, class TakeOffset>
  SUREFOOT_INLINE void read(Take take, TakeOffset take_offset) const {
    if (traits_.scales == ScaleLayout::kKScalesAndMins) return read_k_scales_and_mins(take, take_offset);
    if (traits_.scales == ScaleLayout::kKScales) return read_k_scales(take);
    const bool shared = traits_.scales == ScaleLayout::kScaleAndZero;
    SUREFOOT_UNROLL
    for (int group = 0; group < 2; ++group) {
      take(group, scale(shared ? 0 : group));
      if (!traits_.has_offsets()) continue;
      const RegisterBits offsets = word(traits_.header_lines - 1);
      take_offset(group, traits_.has_zeros() ? signed_field<16>(offsets, shared ? 1 : group) : half(offsets, group));
    }
  }

 private:
  typedef int32_t Signed __attribute__((vector_size(sizeof(Register))));

  SUREFOOT_INLINE RegisterBits word(int index) const { return words_at(strip_, index); }

  template <int Bits>
  static SUREFOOT_INLINE Register signed_field(RegisterBits words, int index) {
    return __builtin_convertvector((Signed)(words << (32 - Bits - index * Bits)) >> (32 - Bits), Register);
  }

  static SUREFOOT_INLINE Register half(RegisterBits words, int index) {
    typedef uint16_t Halves __attribute__((vector_size(sizeof(Register) / 2)));
    const Halves halves = __builtin_convertvector(words >> index * 16, Halves);
    Float16 values[kRegisterLanes];
    std::memcpy(values, &halves, sizeof values);
    return load_widened(values);
  }

  SUREFOOT_INLINE Register scale(int index) const {
    if (traits_.scale_dtype == Dtype::kBFloat16) return (Register)(index ? word(0) & 0xffff0000 : word(0) << 16);
    return traits_.scale_dtype == Dtype::kFloat16 ? half(word(0), index) : (Register)word(index);
  }

  template <class Take>
  SUREFOOT_INLINE void read_k_scales(Take take) const {
    const Register unit = half(word(0), 0);
    for (int line = 1; line < traits_.header_lines; ++line) {
      SUREFOOT_UNROLL
      for (int i = 0; i < 4; ++i) take(4 * (line - 1) + i, unit * signed_field<8>(word(line), i));
    }
  }

  // Scales and mins have six bits. The first four of each fill the low bits of a word's bytes. The other four have
  // their top bits above those, and the rest in the last word.
  template <class Take, class TakeOffset>
  SUREFOOT_INLINE void read_k_scales_and_mins(Take take, TakeOffset take_offset) const {
    const auto read_eight = [&](int part, Register unit, auto put) __attribute__((always_inline)) {
      const RegisterBits first = word(1 + part) & 0x3f3f3f3f;
      const RegisterBits second = (word(3) >> 4 * part & 0x0f0f0f0f) | (word(1 + part) >> 2 & 0x30303030);
      SUREFOOT_UNROLL
      for (int i = 0; i < 8; ++i) put(i, unit * signed_field<8>(i < 4 ? first : second, i % 4));
    };
    read_eight(0, half(word(0), 0), take);
    read_eight(1, -half(word(0), 1), take_offset);
  }

  const FormatTraits& traits_;
  const char* const strip_;
};

}  // namespace surefoot::SUREFOOT_ISA
