// Sixteen floats, in as many registers as the instruction set needs. Every vector kernel is written over this type.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#include "runtime/views.h"
#include SUREFOOT_SIMD_HEADER

#define SUREFOOT_INLINE inline __attribute__((always_inline))
#ifdef __SANITIZE_ADDRESS__
#define SUREFOOT_UNROLL  // Every copy of an access would get a check of its own, which takes minutes to compile.
#else
#define SUREFOOT_UNROLL _Pragma("GCC unroll 16")
#endif
#define SUREFOOT_KEEP_LOOP _Pragma("GCC unroll 1")

namespace surefoot::SUREFOOT_ISA {

constexpr int kRegisterLanes = sizeof(Register) / sizeof(float);
constexpr int kRegisters = kLanes / kRegisterLanes;
typedef uint32_t RegisterBits __attribute__((vector_size(sizeof(Register))));
typedef float UnalignedRegister __attribute__((vector_size(sizeof(Register)), aligned(2), may_alias));

// Adding this to a small float rounds it to an integer, ties to even, which is left in the low bits.
constexpr float kRounder = 0x1.8p23f;
constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

struct Vec {
  Register parts[kRegisters];
};

template <class Function, class... Vecs>
SUREFOOT_INLINE Vec map(Function function, const Vecs&... vecs) {
  Vec result;
  SUREFOOT_UNROLL
  for (int i = 0; i < kRegisters; ++i) result.parts[i] = function(vecs.parts[i]...);
  return result;
}

SUREFOOT_INLINE Vec splat(float value) {
  return map([value] { return broadcast(value); });
}

// Float is float, BFloat16 or Float16.
template <class Float>
SUREFOOT_INLINE Vec load(const Float* from) {
  Vec result;
  SUREFOOT_UNROLL
  for (int i = 0; i < kRegisters; ++i) {
    if constexpr (std::is_same_v<Float, float>) {
      result.parts[i] = *reinterpret_cast<const UnalignedRegister*>(from + i * kRegisterLanes);
    } else {
      result.parts[i] = load_widened(from + i * kRegisterLanes);
    }
  }
  return result;
}

SUREFOOT_INLINE void store(float* to, const Vec& vec) {
  SUREFOOT_UNROLL
  for (int i = 0; i < kRegisters; ++i) *reinterpret_cast<UnalignedRegister*>(to + i * kRegisterLanes) = vec.parts[i];
}

// Loads at most `count` floats and pads with zeros, so that a tail runs the same arithmetic as the rest.
SUREFOOT_INLINE Vec load(const float* from, int count) {
  if (count >= kLanes) return load(from);
  float lanes[kLanes] = {};
  if (count > 0) std::memcpy(lanes, from, count * sizeof(float));
  return load(lanes);
}

SUREFOOT_INLINE void store(float* to, const Vec& vec, int count) {
  if (count >= kLanes) return store(to, vec);
  float lanes[kLanes];
  store(lanes, vec);
  if (count > 0) std::memcpy(to, lanes, count * sizeof(float));
}

SUREFOOT_INLINE Vec operator+(const Vec& a, const Vec& b) {
  return map([](Register x, Register y) { return x + y; }, a, b);
}

SUREFOOT_INLINE Vec operator-(const Vec& a, const Vec& b) {
  return map([](Register x, Register y) { return x - y; }, a, b);
}

SUREFOOT_INLINE Vec operator*(const Vec& a, const Vec& b) {
  return map([](Register x, Register y) { return x * y; }, a, b);
}

SUREFOOT_INLINE Vec operator/(const Vec& a, const Vec& b) {
  return map([](Register x, Register y) { return x / y; }, a, b);
}

// Both give `b` if either is NaN.
SUREFOOT_INLINE Vec min(const Vec& a, const Vec& b) {
  return map([](Register x, Register y) { return x < y ? x : y; }, a, b);
}

SUREFOOT_INLINE Vec max(const Vec& a, const Vec& b) {
  return map([](Register x, Register y) { return x > y ? x : y; }, a, b);
}

SUREFOOT_INLINE Vec fma(const Vec& a, const Vec& b, const Vec& c) {
  return map([](Register x, Register y, Register z) { return multiply_add(x, y, z); }, a, b, c);
}

// Folds the lanes as a fixed tree, which is the same on every instruction set.
template <class Function>
SUREFOOT_INLINE float reduce(const Vec& vec, Function function) {
  float lanes[kLanes];
  store(lanes, vec);
  SUREFOOT_UNROLL
  for (int width = kLanes / 2; width > 0; width /= 2) {
    for (int i = 0; i < width; ++i) lanes[i] = function(lanes[i], lanes[i + width]);
  }
  return lanes[0];
}

SUREFOOT_INLINE float sum_lanes(const Vec& vec) {
  return reduce(vec, [](float a, float b) { return a + b; });
}

SUREFOOT_INLINE float max_lanes(const Vec& vec) {
  return reduce(vec, [](float a, float b) { return std::max(a, b); });
}

// The largest of `count` floats, where `count` is a positive multiple of the lanes.
inline float max_of(const float* values, int count) {
  Vec peak = load(values);
  for (int i = kLanes; i < count; i += kLanes) peak = max(peak, load(values + i));
  return max_lanes(peak);
}

// Within 3 units in the last place from -87 to 88; zero below that range, and its top value above. NaN stays NaN.
SUREFOOT_INLINE Vec exp(const Vec& vec) {
  return map(
      [](Register input) __attribute__((always_inline)) {
        constexpr float kLog2E = 1.44269504f, kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
        // Adding this rounds to an integer n, and leaves n + 127 in the low bits.
        constexpr float kBiasedRounder = kRounder + 127;
        const Register x = input > broadcast(88.0f) ? broadcast(88.0f) : input;
        const Register biased = multiply_add(x, broadcast(kLog2E), broadcast(kBiasedRounder));
        const Register n = biased - broadcast(kBiasedRounder);
        const Register rest = multiply_add(n, broadcast(-kLn2Low), multiply_add(n, broadcast(-kLn2High), x));
        constexpr float kTaylor[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
        Register series = broadcast(1.0f / 720);
        SUREFOOT_UNROLL
        for (int i = 0; i < 6; ++i) series = multiply_add(series, rest, broadcast(kTaylor[i]));
        const Register power_of_two = (Register)((RegisterBits)biased << 23);
        return x < broadcast(-87.0f) ? broadcast(0.0f) : series * power_of_two;
      },
      vec);
}

SUREFOOT_INLINE Vec sigmoid(const Vec& vec) { return splat(1) / (splat(1) + exp(splat(0) - vec)); }

SUREFOOT_INLINE Vec silu(const Vec& vec) { return vec / (splat(1) + exp(splat(0) - vec)); }

// bound * tanh(x / bound)
SUREFOOT_INLINE Vec soft_bound(const Vec& vec, float bound) {
  return (splat(1) - splat(2) / (exp(vec * splat(2 / bound)) + splat(1))) * splat(bound);
}

}  // namespace surefoot::SUREFOOT_ISA
