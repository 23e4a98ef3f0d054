// Weights that a checkpoint stores as FP8 (e4m3) or MXFP4 (e2m1), with a scale for each group of inputs.
//
// A strip is 128 inputs, in one to four groups. An output's part of it is its scales (float32 with FP8, e8m0 with
// MXFP4) and then its codes, in the checkpoint's order. Those bytes are cut into 16-bit words and laid out as float16
// is, so Python packs such a weight as float16.
//
// An output's products with the codes of one group are summed from zero, and that sum times the group's scale is added
// to its total. The second input of each pair comes first, as simd/bfloat16.h has it.
#pragma once

#include <bit>

#include "gemm/format.h"
#include "gemm/formats/float.h"

namespace surefoot::SUREFOOT_ISA {

// Decodes the codes, without their scales.
//
// A code becomes a float16 by a shift and a mask, which is exact for subnormal codes too, and the processor widens
// that. The exponent keeps its bias, so every value comes out `kUnit` times too small, and its scale makes up for it.
// An instruction set that can look values up in a register gets the same numbers faster that way.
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

template <int Bits>
class BlockScaledFormat {
  static constexpr int kTermInputs = 2 / kPairTerms;
  static constexpr int kStripInputs = traits_of(WeightFormat::kMxfp4).strip_inputs;
  static constexpr int kStripTerms = kStripInputs / kTermInputs;
  static constexpr int kMostGroups = 4;
  static constexpr int kDecodedLines = kMostGroups + kStripTerms;

 public:
  static constexpr Dot kDot = kPairDot;
  static constexpr int kTileRows = SUREFOOT_ISA::kTileRows;
  static constexpr int kLeastWidth = tile_width(kTileRows);
  static constexpr int kMostWidth = kWidestTile;
  static constexpr int kBlockInputs = kStripInputs;
  static constexpr int kPrefetchBytes = 8192;
  static constexpr int kDirectRows = 4;
  using PackedRow = float[kStripTerms];
  // For each panel, a line for each group's scales and then one for each term.
  using Decoded = float[kLeastWidth * kDecodedLines * kLanes];

  static void pack_activations(const PackedWeight& weight, const float* inputs, int count, PackedRow& row) {
    if (count < kStripInputs) std::fill_n(row, kStripTerms, 0.0f);
    if (kDot == Dot::kBFloat16 || weight.bfloat16_activations) return pack_terms(inputs, count, row);
    for (int i = 0; i < count; i += kLanes) store(row + i, map(swap_neighbours, load(inputs + i, count - i)));
  }

  static void multiply(int rows, int /*width*/, const KBlock<PackedRow>& block) {
    with_tile_shape(rows, 1, [&]<int Rows, int> {
      constexpr int kWidth = std::max(tile_width(Rows), kLeastWidth);
      // Rows are cut into tiles of nearly one height, so those that share a copy are at least half the most.
      if constexpr (2 * Rows >= kTileRows) {
        if (block.decoded) return micro_kernel<Rows, kWidth, FromCopy>(block);
      }
      if constexpr (Rows <= kDirectRows) micro_kernel<Rows, kWidth, FromCodes>(block);
    });
  }

  [[gnu::noinline]] static void decode(const KBlock<PackedRow>& block, float* decoded) {
    const int groups = groups_of(block);
    Prefetcher prefetcher = prefetcher_of<FromCodes>(block, groups, kLeastWidth);
    for (int panel = 0; panel < kLeastWidth; ++panel, decoded += kDecodedLines * kLanes) {
      const char* strip = block.lines.of_panel(panel);
      for (int group = 0; group < groups; ++group) store(decoded + group * kLanes, FromCodes::scales(strip, group));
      const char* line = strip + FromCodes::scale_lines(groups) * kLineBytes;
      SUREFOOT_KEEP_LOOP
      for (int first = 0; first < kStripTerms; first += FromCodes::kLineTerms) {
        if (first % (kLeastWidth * FromCodes::kLineTerms) == 0) prefetcher.next<kLeastWidth>();
        SUREFOOT_UNROLL
        for (int i = 0; i < FromCodes::kLineTerms; ++i) {
          store(decoded + (kMostGroups + first + i) * kLanes, FromCodes::term(line, i));
        }
        line += kLineBytes;
      }
    }
  }

 private:
  // The two places from which a tile reads weights.
  struct FromCodes : Codes<Bits> {
    static constexpr int kLineTerms = Codes<Bits>::kLineInputs / kTermInputs;
    static int scale_lines(int groups) { return Bits == 8 ? groups : 1; }
    static SUREFOOT_INLINE Vec term(const char* line, int index) {
      if constexpr (kDot == Dot::kBFloat16) {
        return Codes<Bits>::pairs(line, index);
      } else {
        return Codes<Bits>::floats(line, index ^ 1);
      }
    }
  };

  struct FromCopy {
    static constexpr int kLineTerms = 1;
    static int scale_lines(int) { return kMostGroups; }
    static SUREFOOT_INLINE Vec term(const char* line, int) { return load(reinterpret_cast<const float*>(line)); }
    static SUREFOOT_INLINE Vec scales(const char* strip, int group) { return term(strip + group * kLineBytes, 0); }
  };

  static SUREFOOT_INLINE Register add_term(Register a, Register b, Register c) {
#ifdef SUREFOOT_BF16_DOT
    return dot_pairs(a, b, c);
#else
    return multiply_add(a, b, c);
#endif
  }

  // In a strip. A division would delay the first load of every call.
  static int groups_of(const KBlock<PackedRow>& block) {
    return kStripInputs >> std::countr_zero<unsigned>(block.traits->group_inputs);
  }

  // The loops here go over the source's lines of terms.
  template <class Source>
  static SUREFOOT_INLINE Prefetcher prefetcher_of(const KBlock<PackedRow>& block, int groups, int width) {
    const int packed_lines = FromCodes::scale_lines(groups) + kStripTerms / FromCodes::kLineTerms;
    return Prefetcher(block.prefetch, width, kStripTerms / Source::kLineTerms, packed_lines);
  }

  template <int Rows, int Width, class Source>
  [[gnu::noinline]] static void micro_kernel(const KBlock<PackedRow>& block) {
    constexpr bool kFromCopy = std::is_same_v<Source, FromCopy>;
    const ptrdiff_t stride = kFromCopy ? kDecodedLines * kLineBytes : block.lines.panel_bytes;
    const int groups = groups_of(block), group_lines = block.traits->group_inputs / kTermInputs / Source::kLineTerms;
    const char* const strip = kFromCopy ? reinterpret_cast<const char*>(block.decoded) : block.lines.line;
    const char* line = strip + Source::scale_lines(groups) * kLineBytes;
    const float* packed = *block.rows;
    float* const acc = block.acc;
    Prefetcher prefetcher = prefetcher_of<Source>(block, groups, Width);
    if (block.first) MicroKernel<Rows, Width>(nullptr, 0).save(acc, kAccStride);
    for (int group = 0; group < groups; ++group) {
      MicroKernel<Rows, Width> tile(nullptr, 0);
      SUREFOOT_KEEP_LOOP
      for (int left = group_lines; left > 0; --left) {
        SUREFOOT_UNROLL
        for (int term = 0; term < Source::kLineTerms; ++term) {
          tile.add(
              packed++, kStripTerms,
              [&](int i) __attribute__((always_inline)) { return Source::term(line + i * stride, term); },
              [](Register a, Register b, Register c) { return add_term(a, b, c); });
        }
        prefetcher.next<Width>();
        line += kLineBytes;
      }
      SUREFOOT_UNROLL
      for (int i = 0; i < Width; ++i) {
        const Vec scales = Source::scales(strip + i * stride, group);
        SUREFOOT_UNROLL
        for (int row = 0; row < Rows; ++row) {
          float* sum = acc + row * kAccStride + i * kLanes;
          store(sum, fma(tile.acc[row][i], scales, load(sum)));
        }
      }
    }
  }
};

}  // namespace surefoot::SUREFOOT_ISA
