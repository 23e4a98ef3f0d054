// The 16-bit floats, their scalar conversions, and the dtypes of tensors. Narrowing rounds to nearest, ties to even.
#pragma once

#include <bit>
#include <cstdint>

namespace surefoot {

struct BFloat16 {
  uint16_t bits;
};

struct Float16 {
  uint16_t bits;
};

enum class Dtype { kFloat32, kBFloat16, kFloat16, kInt32, kUInt8, kOther };

// Calls `function` with a value of the type that `dtype` names, which is one of the floats.
template <class Function>
auto with_element_type(Dtype dtype, Function function) {
  if (dtype == Dtype::kBFloat16) return function(BFloat16{});
  if (dtype == Dtype::kFloat16) return function(Float16{});
  return function(float{});
}

inline float widen(float value) { return value; }

inline float widen(BFloat16 value) { return std::bit_cast<float>(uint32_t{value.bits} << 16); }

inline float widen(Float16 value) {
  const uint32_t sign = uint32_t{value.bits & 0x8000u} << 16;
  const uint32_t shifted = uint32_t{value.bits & 0x7fffu} << 13;
  const bool finite = (value.bits & 0x7c00u) != 0x7c00u;
  // The product moves the exponent's bias from 15 to 127, and normalises subnormals on the way.
  const uint32_t magnitude =
      finite ? std::bit_cast<uint32_t>(std::bit_cast<float>(shifted) * 0x1p112f) : shifted | 0x7f800000u;
  return std::bit_cast<float>(sign | magnitude);
}

inline uint32_t shift_right_rounding(uint32_t bits, int places) {
  return (bits + (1u << (places - 1)) - 1 + (bits >> places & 1)) >> places;
}

template <class T>
T narrow(float value);

template <>
inline float narrow(float value) {
  return value;
}

template <>
inline BFloat16 narrow(float value) {
  return {static_cast<uint16_t>(value != value ? 0x7fc0u : shift_right_rounding(std::bit_cast<uint32_t>(value), 16))};
}

template <>
inline Float16 narrow(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value) & 0x7fffffffu;
  const uint32_t sign = std::bit_cast<uint32_t>(value) >> 16 & 0x8000u;
  const float magnitude = std::bit_cast<float>(bits);
  uint32_t half;
  if (value != value) {
    half = 0x7e00u;
  } else if (magnitude >= 65520.0f) {
    half = 0x7c00u;
  } else if (magnitude < 0x1p-14f) {
    // Floats near 0.5 are spaced as float16's subnormals are, so the addition does the rounding.
    half = std::bit_cast<uint32_t>(magnitude + 0.5f) - std::bit_cast<uint32_t>(0.5f);
  } else {
    half = shift_right_rounding(bits - (112u << 23), 13);
  }
  return {static_cast<uint16_t>(sign | half)};
}

}  // namespace surefoot
