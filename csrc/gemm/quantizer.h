// Rounds weights to int8 or int4 at load, into strips with bfloat16 scales.
#pragma once

#include <limits>
#include <span>

#include "gemm/format.h"
#include "simd/transpose.h"

namespace surefoot::SUREFOOT_ISA {

constexpr int kQuantizedGroup = 32;

// Each is tried as the quant of a group's amax, its weight of the largest magnitude. The negative end is the longer.
constexpr float kAmaxQuants8[] = {-128, -127, -126, -125};
constexpr float kAmaxQuants4[] = {-7, -7.4f, -7.7f, -8, -8.3f, -8.6f};

// Rounds one group of as many outputs as a register has lanes. quantization/integer.py has the same arithmetic, step
// for step. Nothing is fused and each output has a lane of its own, so the bits are the same on every processor.
template <int Bits>
class GroupQuantizer {
 public:
  // `weights` is [kQuantizedGroup][kPanelWidth].
  explicit GroupQuantizer(const float* weights) : weights_(weights) {
    Register amax = broadcast(0), spoiled = broadcast(0);
    for (int i = 0; i < kQuantizedGroup; ++i) {
      amax = magnitude(weight(i)) > magnitude(amax) ? weight(i) : amax;
      spoiled += weight(i) * broadcast(0);
    }
    amax = magnitude(amax) > broadcast(kLeastAmax) ? amax : broadcast(kLeastAmax);
    Register least_cost = broadcast(std::numeric_limits<float>::infinity());
    for (const float amax_quant : Bits == 8 ? std::span<const float>(kAmaxQuants8) : kAmaxQuants4) {
      const auto [scale, cost] = Bits == 8 ? divide(amax, amax_quant) : fit(amax, amax_quant);
      scale_ = cost < least_cost ? scale : scale_;
      least_cost = cost < least_cost ? cost : least_cost;
    }
    inverse_ = broadcast(1) / scale_;
    // A weight that is not finite must show in the outputs.
    scale_ = spoiled == spoiled ? scale_ : broadcast(std::numeric_limits<float>::quiet_NaN());
  }

  // As bfloat16, in the low half of each lane.
  RegisterBits scale() const { return (RegisterBits)scale_ >> 16; }

  // As it is stored, in the low bits of each lane.
  RegisterBits quant(int input) const {
    const Register zero_point = broadcast(kRounder + (Bits == 4 ? 8 : 0));
    return (RegisterBits)(clamped(weight(input) * inverse_) + zero_point) & ((1u << Bits) - 1);
  }

 private:
  static constexpr float kLeastAmax = 0x1p-100f;  // Keeps a scale's reciprocal finite.
  static constexpr float kLowest = -(1 << (Bits - 1));

  struct Trial {
    Register scale;
    Register cost;
  };

  static Register magnitude(Register value) { return (Register)((RegisterBits)value & 0x7fffffff); }

  static Register to_bfloat16(Register value) {
    const RegisterBits bits = (RegisterBits)value;
    return (Register)((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
  }

  static Register clamped(Register quant) {
    quant = quant > broadcast(kLowest) ? quant : broadcast(kLowest);
    return quant < broadcast(-kLowest - 1) ? quant : broadcast(-kLowest - 1);
  }

  Register weight(int input) const {
    return *reinterpret_cast<const UnalignedRegister*>(weights_ + input * kPanelWidth);
  }

  static Register quant_near(Register value) { return clamped(value) + broadcast(kRounder) - broadcast(kRounder); }

  // With 8 bits, rounding the scale moves the quants, so each scale is judged as it will be stored.
  Trial divide(Register amax, float amax_quant) const {
    const Register scale = to_bfloat16(amax / broadcast(amax_quant)), inverse = broadcast(1) / scale;
    Register cost = broadcast(0);
    for (int i = 0; i < kQuantizedGroup; ++i) {
      const Register exact = weight(i) * inverse, miss = quant_near(exact) - exact;
      cost += miss * miss;
    }
    return {scale, cost};
  }

  // With 4 bits, the scale is fitted to the quants by least squares. A miss counts by the square of its weight, as a
  // model suffers most from errors in its large weights.
  Trial fit(Register amax, float amax_quant) const {
    const Register inverse = broadcast(1) / amax;
    Register overlap = broadcast(0), energy = broadcast(0);
    for (int i = 0; i < kQuantizedGroup; ++i) {
      const Register share = weight(i) * inverse, quant = quant_near(share * broadcast(amax_quant));
      const Register counted = share * share * quant;
      overlap += counted * share;
      energy += counted * quant;
    }
    const Register ratio = overlap / energy;
    return {to_bfloat16(ratio * amax), -(ratio * overlap)};
  }

  const float* const weights_;
  Register scale_ = broadcast(kLeastAmax);  // Stays if no trial has a cost, as when every weight is zero.
  Register inverse_;
};

template <int Bits, class Source>
void quantize_strip(const SourceRows<Source>& source, char* strip) {
  static_assert(kPackInputs == 2 * kQuantizedGroup);
  constexpr int kLineInputs = 32 / Bits;
  alignas(kLineBytes) float weights[kPackInputs][kPanelWidth];
  for (int first = 0; first < kPackInputs; first += kLanes) {
    transpose([&](int row, int lane) { return load(source[row] + first).parts[lane / kRegisterLanes]; },
              weights[first]);
  }
  for (int lane = 0; lane < kPanelWidth; lane += kRegisterLanes) {
    const auto write = [&](int line, RegisterBits bits) {
      std::memcpy(strip + line * kLineBytes + lane * sizeof(float), &bits, sizeof bits);
    };
    RegisterBits scales = {};
    for (int first = 0; first < kPackInputs; first += kQuantizedGroup) {
      const GroupQuantizer<Bits> group(weights[first] + lane);
      scales |= group.scale() << (first / kQuantizedGroup * 16);
      for (int input = 0; input < kQuantizedGroup; input += kLineInputs) {
        RegisterBits quants = {};
        for (int i = 0; i < kLineInputs; ++i) quants |= group.quant(input + i) << (i % 4 * 8 + i / 4 * 4);
        write(1 + (first + input) / kLineInputs, quants);
      }
    }
    write(0, scales);
  }
}

}  // namespace surefoot::SUREFOOT_ISA
