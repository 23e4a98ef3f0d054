// exp and log for kernels, from IEEE operations alone. libm's differ between processors and between its releases, so no
// kernel may call it for anything but sqrt.
#pragma once

#include <bit>
#include <limits>

#include "simd/vec.h"

namespace surefoot::SUREFOOT_ISA {

// As one lane of the vector's.
SUREFOOT_INLINE float exp(float x) { return exp(splat(x)).parts[0][0]; }

// 2 atanh(ratio), which is log((1 + ratio) / (1 - ratio)), for a ratio within 0.18 of zero.
inline double twice_atanh(double ratio) {
  const double square = ratio * ratio;
  double series = 2.0 / 23;
  SUREFOOT_UNROLL
  for (int odd = 21; odd > 1; odd -= 2) series = series * square + 2.0 / odd;
  return 2 * ratio + ratio * square * series;
}

// Within 3 units in the last place, as is log1p.
inline double log(double x) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  constexpr double kLn2High = 0x1.62e42feep-1, kLn2Low = 0x1.a39ef35793c76p-33;
  if (x == 0) return -kInfinity;
  if (!(x > 0 && x < kInfinity)) return x < 0 ? std::numeric_limits<double>::quiet_NaN() : x;
  const bool subnormal = x < std::numeric_limits<double>::min();
  const int64_t bits = std::bit_cast<int64_t>(subnormal ? x * 0x1p54 : x);
  // x is a power of two times a number from the root of 1/2 to the root of 2.
  const int64_t exponent = (bits - std::bit_cast<int64_t>(0x1.6a09e667f3bcdp-1)) >> 52;
  const double rest = std::bit_cast<double>(bits - (exponent << 52));
  const double doublings = static_cast<double>(subnormal ? exponent - 54 : exponent);
  return doublings * kLn2High + (doublings * kLn2Low + twice_atanh((rest - 1) / (rest + 1)));
}

inline float log(float x) { return static_cast<float>(log(static_cast<double>(x))); }

inline double log1p(double x) { return x > -0.29 && x < 0.41 ? twice_atanh(x / (2 + x)) : log(1 + x); }

// log(1 + exp(x)). With `small` for exp(-|x|), the series of 2 atanh(small / (2 + small)) keeps the digits that
// 1 + small would round away.
SUREFOOT_INLINE Vec softplus(const Vec& vec) {
  const Vec small = exp(min(vec, splat(0) - vec)), ratio = small / (splat(2) + small), square = ratio * ratio;
  Vec series = splat(2.0f / 15);
  SUREFOOT_UNROLL
  for (int odd = 13; odd > 0; odd -= 2) series = fma(series, square, splat(2.0f / static_cast<float>(odd)));
  return fma(series, ratio, max(splat(0), vec));
}

}  // namespace surefoot::SUREFOOT_ISA
