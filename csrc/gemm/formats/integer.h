// Weights rounded at load to int8 or int4. Each group of 32 along the inputs has a scale, and two groups make a strip.
//
// A strip's first line has its scales, as [16][2] of bfloat16, and the others are [16][4] of bytes. With 8 bits, a line
// has the quants of four inputs, signed. With 4 bits it has those of eight, with a zero point of 8: the first four in
// the low halves of the bytes.
//
// The GEMM scales each group of a row's activations to bytes. Its dot product with a group of quants is an exact
// integer, which is multiplied by the two scales and added to the output's float sum.
#pragma once

#include <limits>
#include <span>

#include "gemm/format.h"
#include "simd/integers.h"
#include "simd/transpose.h"

namespace surefoot::SUREFOOT_ISA {

constexpr int kGroupInputs = traits_of(WeightFormat::kInt8).group_inputs;
constexpr int kStripInputs = traits_of(WeightFormat::kInt8).strip_inputs;
static_assert(kStripInputs == 2 * kGroupInputs && kStripInputs == kPackInputs);

// Each is tried as the quant of a group's amax, its weight of the largest magnitude. The negative end is the longer.
constexpr float kAmaxQuants8[] = {-128, -127, -126, -125};
constexpr float kAmaxQuants4[] = {-7, -7.4f, -7.7f, -8, -8.3f, -8.6f};

// Rounds one group of as many outputs as a register has lanes. quantization/integer.py has the same arithmetic, step
// for step. Nothing is fused and each output has a lane of its own, so the bits are the same on every processor.
template <int Bits>
class GroupQuantizer {
 public:
  // `weights` is [kGroupInputs][kPanelWidth].
  explicit GroupQuantizer(const float* weights) : weights_(weights) {
    Register amax = broadcast(0), spoiled = broadcast(0);
    for (int i = 0; i < kGroupInputs; ++i) {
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
    for (int i = 0; i < kGroupInputs; ++i) {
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
    for (int i = 0; i < kGroupInputs; ++i) {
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

template <int Bits>
class IntegerFormat {
  static constexpr int kLineInputs = 32 / Bits;
  static constexpr int kStripLines = traits_of(Bits == 8 ? WeightFormat::kInt8 : WeightFormat::kInt4).strip_lines;

  struct PackedGroup {
    int8_t quants[kGroupInputs];
    float scale;
    int32_t correction;  // For the zero point of the weights.
  };

 public:
  static constexpr Dot kDot = Dot::kInteger;
  // Products made in pairs need spare registers, and with VNNI a taller tile is no faster.
  static constexpr int kTileRows = 4;
  static constexpr int kLeastWidth = 1;
  static constexpr int kBlockStrips = Bits == 8 ? 9 : 16;
  static constexpr int kPrefetchBytes = 0;
  using PackedRow = PackedGroup[kBlockStrips * kStripInputs / kGroupInputs];

  template <class Source>
  static void pack_weights(const SourceRows<Source>& source, int /*count*/, char* strip) {
    alignas(kLineBytes) float weights[kStripInputs][kPanelWidth];
    for (int first = 0; first < kStripInputs; first += kLanes) {
      transpose([&](int row, int lane) { return load(source[row] + first).parts[lane / kRegisterLanes]; },
                weights[first]);
    }
    quantize_strip(weights[0], strip);
  }

  static float read(const char* panel, int lane, int input) {
    const char* strip = panel + input / kStripInputs * kStripLines * kLineBytes;
    const int place = input % kStripInputs;
    const int byte = static_cast<int8_t>(strip[(1 + place / kLineInputs) * kLineBytes + lane * 4 + place % 4]);
    const int quant = Bits == 8 ? byte : (byte >> (place & 4) & 15) - 8;
    return static_cast<float>(quant) * widen(reinterpret_cast<const BFloat16*>(strip)[lane * 2 + place / kGroupInputs]);
  }

#ifdef SUREFOOT_INTEGERS
  static void pack_activations(const float* inputs, int count, PackedRow& row) {
    for (int first = 0; first < round_up(count, kStripInputs); first += kGroupInputs) {
      const auto vec_at = [&](int start) { return load(inputs + std::min(start, count), count - start); };
      pack_group({vec_at(first), vec_at(first + kLanes)}, row[first / kGroupInputs]);
    }
  }

  static void multiply(int rows, int width, const KBlock<PackedRow>& block) {
    with_tile_shape<kTileRows>(rows, width, [&]<int Rows, int Width> { micro_kernel<Rows, Width>(block); });
  }
#endif

 private:
  // `weights` is [kStripInputs][kPanelWidth].
  static void quantize_strip(const float* weights, char* strip) {
    for (int lane = 0; lane < kPanelWidth; lane += kRegisterLanes) {
      const auto write = [&](int line, RegisterBits bits) {
        std::memcpy(strip + line * kLineBytes + lane * sizeof(float), &bits, sizeof bits);
      };
      RegisterBits scales = {};
      for (int first = 0; first < kStripInputs; first += kGroupInputs) {
        const GroupQuantizer<Bits> group(weights + first * kPanelWidth + lane);
        scales |= group.scale() << (first / kGroupInputs * 16);
        for (int input = 0; input < kGroupInputs; input += kLineInputs) {
          RegisterBits quants = {};
          for (int i = 0; i < kLineInputs; ++i) quants |= group.quant(input + i) << (i % 4 * 8 + i / 4 * 4);
          write(1 + (first + input) / kLineInputs, quants);
        }
      }
      write(0, scales);
    }
  }

#ifdef SUREFOOT_INTEGERS
  static constexpr int kStride = std::extent_v<PackedRow>;

  template <int Rows, int Width>
  [[gnu::noinline]] static void micro_kernel(const KBlock<PackedRow>& block) {
    // The integer sums fill the registers, so the float sums stay in memory.
    float* const acc = block.acc;
    if (block.first) MicroKernel<Rows, Width>(nullptr, 0).save(acc, kAccStride);
    const PackedGroup* packed = *block.rows;
    Lines lines = block.lines;
    for (int left = block.strips; left > 0; --left) {
      const Lines scales = lines;
      lines.advance<Width>();
      for (int shift = 16; shift >= 0; shift -= 16) {
        GroupDots<Rows, Width> group(packed++);
        SUREFOOT_KEEP_LOOP
        for (int input = 0; input < kGroupInputs; input += kLineInputs) {
          group.add_line(lines, input);
          lines.advance<Width>();
        }
        group.scale_into(acc, scales, shift);
        // Or the compiler unrolls this loop, and keeps a second copy of the sums on the stack.
        asm volatile("" : "+r"(shift) : : "memory");
      }
    }
  }

  static SUREFOOT_INLINE void pack_group(const Vec (&inputs)[2], PackedGroup& packed) {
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
    packed.correction = -IntegerDot<Bits>::kZeroPoint * lane_sum(total);
  }

  // The integer sums of a tile over one group.
  template <int Rows, int Width>
  class GroupDots {
   public:
    SUREFOOT_INLINE explicit GroupDots(const PackedGroup* packed) : packed_(packed) {
      SUREFOOT_UNROLL
      for (int row = 0; row < Rows; ++row) {
        SUREFOOT_UNROLL
        for (int i = 0; i < kColumns; ++i) acc_[row][i] = IntegerDot<Bits>::start(packed[row * kStride].correction);
      }
    }

    SUREFOOT_INLINE void add_line(Lines& lines, int input) {
      if constexpr (Bits == 8) {
        add_quads(lines, input, [](RegisterBits bytes) { return bytes ^ IntegerDot<Bits>::kZeroPoint * 0x01010101u; });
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
          const PackedGroup& packed = packed_[row * kStride];
          const Register dot =
              __builtin_convertvector(IntegerDot<Bits>::finish(acc_[row][i], packed.correction), Register);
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
        for (int i = 0; i < kColumns; ++i)
          acc_[row][i] = IntegerDot<Bits>::add(weights[i], Integers{} + quad, acc_[row][i]);
      }
    }

    const PackedGroup* const packed_;
    Integers acc_[Rows][kColumns];
  };
#endif
};

}  // namespace surefoot::SUREFOOT_ISA
