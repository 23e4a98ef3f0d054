// How the matmul reads quantized weights. See PackedWeight for the layout.
//
// Each group of a row's inputs is scaled to bytes. Its dot product with a group of weights is an exact integer, which
// is multiplied by the two scales and added to the output's float sum.
#pragma once

#include "gemm/k_block.h"
#include "simd/integers.h"

namespace surefoot::SUREFOOT_ISA {

template <int Bits>
class QuantizedFormat {
  using Dot = IntegerDot<Bits>;

 public:
  struct PackedRow {
    int8_t quants[kGroupInputs];
    float scale;
    int32_t correction;
  };

  static constexpr int kStepInputs = kStripInputs;
  static constexpr int kStepLines = strip_lines(Bits);
  static constexpr int kStagedPerStep = kStripInputs / kGroupInputs;
  static constexpr int kChunkSteps = Bits == 8 ? 9 : 16;
  // Products made in pairs need spare registers, and with VNNI a taller tile is no faster.
  static constexpr int kTileRows = 4;

  static void pack_activations(const float* inputs, int count, PackedRow* packed) {
    for (int first = 0; first < round_up(count, kStripInputs); first += kGroupInputs) {
      const auto vec_at = [&](int start) { return load(inputs + std::min(start, count), count - start); };
      stage_group({vec_at(first), vec_at(first + kLanes)}, *packed++);
    }
  }

  template <int Rows, int Width>
  [[gnu::noinline]] static void multiply(const KBlock<PackedRow>& block) {
    // The integer sums fill the registers, so the float sums stay in memory.
    float* const acc = block.acc;
    if (block.first) MicroKernel<Rows, Width>(nullptr, 0).save(acc, kAccStride);
    const PackedRow* packed = block.packed;
    Lines lines = block.lines;
    for (int left = block.steps; left > 0; --left) {
      const Lines scales = lines;
      lines.advance<Width>();
      for (int shift = 16; shift >= 0; shift -= 16) {
        GroupSums<Rows, Width> group(packed++);
        SUREFOOT_KEEP_LOOP
        for (int input = 0; input < kGroupInputs; input += 32 / Bits) {
          group.add_line(lines, input);
          lines.advance<Width>();
        }
        group.scale_into(acc, scales, shift);
        // Or the compiler unrolls this loop, and keeps a second copy of the sums on the stack.
        asm volatile("" : "+r"(shift) : : "memory");
      }
    }
  }

 private:
  static constexpr int kStride = kChunkSteps * kStagedPerStep;

  static SUREFOOT_INLINE void stage_group(const Vec (&inputs)[2], PackedRow& packed) {
    // Compared as integers, a NaN is the largest, and so reaches the outputs by way of the scale.
    // The floor keeps the reciprocal finite.
    Integers amaxes = Integers{} + std::bit_cast<int32_t>(0x1p-100f);
    for (const Vec& vec : inputs) {
      for (const Register part : vec.parts) {
        const Integers magnitudes = (Integers)part & 0x7fffffff;
        amaxes = magnitudes > amaxes ? magnitudes : amaxes;
      }
    }
    const float amax = std::bit_cast<float>(largest_lane(amaxes));
    const Register factor = broadcast(127 / amax);
    Integers total = {};
    int8_t* quants = packed.quants;
    for (const Vec& vec : inputs) {
      for (const Register part : vec.parts) {
        // The low byte alone, so that the garbage which a NaN leaves cannot overflow a sum.
        const Integers rounded = (Integers)((RegisterBits)(part * factor + broadcast(kRounder)) << 24) >> 24;
        store_bytes(quants, rounded);
        quants += kRegisterLanes;
        total += rounded;
      }
    }
    packed.scale = amax * (1.0f / 127);
    packed.correction = -Dot::kZeroPoint * lane_sum(total);
  }

  // The integer sums of a tile over one group.
  template <int Rows, int Width>
  class GroupSums {
   public:
    SUREFOOT_INLINE explicit GroupSums(const PackedRow* packed) : packed_(packed) {
      SUREFOOT_UNROLL
      for (int row = 0; row < Rows; ++row) {
        SUREFOOT_UNROLL
        for (int i = 0; i < kColumns; ++i) acc_[row][i] = Dot::start(packed[row * kStride].correction);
      }
    }

    SUREFOOT_INLINE void add_line(Lines& lines, int input) {
      if constexpr (Bits == 8) {
        add_quads(lines, input, [](RegisterBits bytes) { return bytes ^ Dot::kZeroPoint * 0x01010101u; });
      } else {
        add_quads(lines, input, [](RegisterBits bytes) { return bytes & 0x0f0f0f0f; });
        // Makes the compiler load the line again: holding it in registers would spill sums.
        asm("" : "+r"(lines.line));
        add_quads(lines, input + 4, [](RegisterBits bytes) { return bytes >> 4 & 0x0f0f0f0f; });
      }
    }

    // `shift` brings this group's half of each pair of scales to the top.
    SUREFOOT_INLINE void scale_into(float* acc, const Lines& scale_lines, int shift) const {
      SUREFOOT_UNROLL
      for (int i = 0; i < kColumns; ++i) {
        const Register scales = (Register)(bits_at(scale_lines, i) << shift & 0xffff0000);
        SUREFOOT_UNROLL
        for (int row = 0; row < Rows; ++row) {
          const PackedRow& packed = packed_[row * kStride];
          const Register dot = __builtin_convertvector(Dot::finish(acc_[row][i], packed.correction), Register);
          UnalignedRegister& sum = *reinterpret_cast<UnalignedRegister*>(acc + row * kAccStride + i * kRegisterLanes);
          sum = multiply_add(dot, scales * broadcast(packed.scale), sum);
        }
      }
    }

   private:
    static constexpr int kColumns = Width * kRegisters;

    static SUREFOOT_INLINE RegisterBits bits_at(const Lines& lines, int column) {
      return (RegisterBits) reinterpret_cast<const UnalignedRegister*>(
          lines.of_panel(column / kRegisters))[column % kRegisters];
    }

    template <class Unpack>
    SUREFOOT_INLINE void add_quads(const Lines& lines, int input, Unpack unpack) {
      Integers weights[kColumns];
      SUREFOOT_UNROLL
      for (int i = 0; i < kColumns; ++i) weights[i] = (Integers)unpack(bits_at(lines, i));
      SUREFOOT_UNROLL
      for (int row = 0; row < Rows; ++row) {
        int32_t quad;
        std::memcpy(&quad, packed_[row * kStride].quants + input, sizeof quad);
        SUREFOOT_UNROLL
        for (int i = 0; i < kColumns; ++i) acc_[row][i] = Dot::add(weights[i], Integers{} + quad, acc_[row][i]);
      }
    }

    const PackedRow* const packed_;
    Integers acc_[Rows][kColumns];
  };
};

}  // namespace surefoot::SUREFOOT_ISA
