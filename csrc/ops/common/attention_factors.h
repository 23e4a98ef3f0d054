// The arithmetic of attention's two products, for each kind of KV cache. Either is a chain of fused multiply-adds that
// starts from zero and takes its terms in order.
//
// `round` and `weigh` make the factors of queries and of scores less their peak. `store` and `at` keep them in a row
// of floats. `load_keys` and `load_values` read `kTerms` vectors of the cache as one, and `add` adds so many terms to a
// sum, where `add_one` adds one.
#pragma once

#include "ops/common/fp8_cache.h"
#include "simd/bfloat16.h"

namespace surefoot::SUREFOOT_ISA {

struct FloatFactors {
  static constexpr int kTerms = 1;

  SUREFOOT_INLINE static Vec round(const Vec& vec) { return vec; }
  SUREFOOT_INLINE static Vec weigh(const Vec& vec) { return exp(vec); }
  SUREFOOT_INLINE static void store(float* row, ptrdiff_t index, const Vec& vec) {
    SUREFOOT_ISA::store(row + index, vec);
  }
  SUREFOOT_INLINE static float at(const float* row, int index) { return row[index]; }

  template <class Element>
  SUREFOOT_INLINE static Vec load_keys(const Element* from, ptrdiff_t) {
    return load(from);
  }

  // The vector at `index` among `Width` of a token's.
  template <int Width, class Element>
  SUREFOOT_INLINE static Vec load_values(const Element* from, ptrdiff_t, int index) {
    return load(from + index * kLanes);
  }

  SUREFOOT_INLINE static Register add_one(Register a, Register b, Register sum) { return multiply_add(a, b, sum); }
  SUREFOOT_INLINE static Register add(Register a, Register b, Register sum) { return add_one(a, b, sum); }
};

// Rounded to bfloat16, as in FlashAttention, and held as floats.
struct RoundedFactors : FloatFactors {
  SUREFOOT_INLINE static Vec round(const Vec& vec) {
    return map([](Register value) { return round_to_factor(value); }, vec);
  }

  // exp(x) for x <= 0. Before it is rounded, its error is a thirtieth of the rounding's.
  SUREFOOT_INLINE static Vec weigh(const Vec& vec) {
    return map(
        [](Register x) __attribute__((always_inline)) {
          constexpr float kLog2E = 1.44269504f, kBiasedRounder = kRounder + 127;
          const Register biased = multiply_add(x, broadcast(kLog2E), broadcast(kBiasedRounder));
          const Register rest = multiply_add(x, broadcast(kLog2E), broadcast(kBiasedRounder) - biased);
          Register series = multiply_add(broadcast(0.05500893f), rest, broadcast(0.24221096f));
          series = multiply_add(multiply_add(series, rest, broadcast(0.69328293f)), rest, broadcast(1.0f));
          const Register exact = series * (Register)((RegisterBits)biased << 23);
          // Ties go up. The bound keeps a weight above kLeastFactor.
          return x < broadcast(-38.0f) ? broadcast(0.0f) : (Register)(((RegisterBits)exact + 0x8000) & 0xffff0000);
        },
        vec);
  }

  SUREFOOT_INLINE static Register add_one(Register a, Register b, Register sum) { return add_exact_product(a, b, sum); }
  SUREFOOT_INLINE static Register add(Register a, Register b, Register sum) { return add_one(a, b, sum); }
};

#ifdef SUREFOOT_BF16_DOT

// The same sums, two terms at a time. The dot product takes the high half of a pair first.
struct PairedFactors : RoundedFactors {
  static constexpr int kTerms = 2;

  SUREFOOT_INLINE static void store(float* row, ptrdiff_t index, const Vec& vec) {
    store_as_pairs(row + index / 2, vec.parts[0]);
  }

  SUREFOOT_INLINE static float at(const float* row, int index) {
    const uint32_t pair = std::bit_cast<uint32_t>(row[index / 2]);
    return std::bit_cast<float>(index % 2 ? pair << 16 : pair & 0xffff0000);
  }

  template <class Element>
  SUREFOOT_INLINE static Vec load_keys(const Element* from, ptrdiff_t stride) {
    if (__builtin_constant_p(stride) && stride == kLanes) return {pair_halves(load_row(from))};
    return {pair_rows(load_half_row(from), load_half_row(from + stride), 0)};
  }

  template <int Width, class Element>
  SUREFOOT_INLINE static Vec load_values(const Element* from, ptrdiff_t stride, int index) {
    if constexpr (Width == 1) return load_keys(from, stride);
    from += index / 2 * 2 * kLanes;
    return {pair_rows(load_row(from), load_row(from + stride), index % 2)};
  }

  SUREFOOT_INLINE static Register add(Register a, Register b, Register sum) { return dot_pairs(a, b, sum); }
};

using BFloat16Factors = PairedFactors;
#else
using BFloat16Factors = RoundedFactors;
#endif

template <class Element>
using FactorsFor = std::conditional_t<std::is_same_v<Element, BFloat16> || std::is_same_v<Element, Float8>,
                                      BFloat16Factors, FloatFactors>;

}  // namespace surefoot::SUREFOOT_ISA
