// The entries of an FP8 KV cache, as `to_fp8` in ops/paged_attention.py defines them. No code is zero, subnormal or
// NaN, so moving its bits widens it.
#pragma once

#include "simd/vec.h"

namespace surefoot::SUREFOOT_ISA {

struct Float8 {
  uint8_t bits;
};

// A code is widened to its value over this.
constexpr float kCodeGain = 256;

// Writes the codes `stride` apart, and returns their scale.
inline BFloat16 write_codes(const float* from, int count, Float8* to, ptrdiff_t stride) {
  constexpr float kLeast = 0x1p-6f, kLargest = 448;
  uint32_t peak = 0;  // As bits, among which NaN is the highest.
  for (int i = 0; i < count; ++i) peak = std::max(peak, std::bit_cast<uint32_t>(from[i]) & 0x7fffffff);
  const BFloat16 scale = narrow<BFloat16>(std::max(std::bit_cast<float>(peak) * (1 / kLargest), 0x1p-48f));
  const auto encode = [divisor = broadcast(widen(scale))](Register value) {
    const Register ratio = (Register)((RegisterBits)value & 0x7fffffff) / divisor;
    const Register raised = ratio > broadcast(kLeast) ? ratio : broadcast(kLeast);
    const RegisterBits bits = (RegisterBits)(raised < broadcast(kLargest) ? raised : broadcast(kLargest));
    const RegisterBits rounded = (bits + 0x7ffff + (bits >> 20 & 1)) >> 20;
    return (Register)((rounded - (120 << 3)) | ((RegisterBits)value >> 24 & 0x80));
  };
  for (int i = 0; i < count; i += kLanes) {
    uint32_t lanes[kLanes];
    const Vec codes = map(encode, load(from + i, count - i));
    std::memcpy(lanes, &codes, sizeof lanes);
    for (int lane = 0; lane < std::min(kLanes, count - i); ++lane) to[(i + lane) * stride].bits = lanes[lane];
  }
  return scale;
}

// Extends each code's sign over a lane. GCC would not find these instructions.
SUREFOOT_INLINE RegisterBits load_codes(const Float8* from) {
#if defined(__AVX512F__)
  return (RegisterBits)_mm512_cvtepi8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
#elif defined(__AVX2__)
  return (RegisterBits)_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from)));
#else
  typedef int32_t Lanes __attribute__((vector_size(sizeof(Register))));
  int32_t codes;
  std::memcpy(&codes, from, sizeof codes);
  return (RegisterBits)((Lanes{} + codes) << Lanes{24, 16, 8, 0} >> 24);
#endif
}

SUREFOOT_INLINE Vec load(const Float8* from) {
  Vec result;
  SUREFOOT_UNROLL
  for (int i = 0; i < kRegisters; ++i) {
    result.parts[i] = (Register)((load_codes(from + i * kRegisterLanes) << 20 & 0x87f00000) | 0x38000000);
  }
  return result;
}

#ifdef SUREFOOT_BF16_DOT

inline __m512i widen_row(__m256i codes) {
  return (_mm512_slli_epi16(_mm512_cvtepi8_epi16(codes), 4) & _mm512_set1_epi16(0x87f0)) | _mm512_set1_epi16(0x3800);
}

inline __m512i load_row(const Float8* from) {
  return widen_row(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
}

inline __m512i load_half_row(const Float8* from) {
  return widen_row(_mm256_castsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
}

#endif

// As `with_element_type`, for the dtype of a KV cache.
template <class Function>
auto with_cache_element(Dtype dtype, Function function) {
  return dtype == Dtype::kUInt8 ? function(Float8{}) : with_element_type(dtype, function);
}

}  // namespace surefoot::SUREFOOT_ISA
