// A block of rows times a range of panels of FP8 or MXFP4 weights: what BlockedGemm is to the other formats.
//
// An output's products with the codes of one group are summed from zero, and that sum times the group's scale is added
// to its total. A few rows expand the codes in registers. More rows share a copy of each strip, expanded into the
// first-level cache. The arithmetic is the same either way.
#pragma once

#include "gemm/blocked_gemm.h"
#include "gemm/formats/float.h"
#include "gemm/formats/scaled_codes.h"

namespace surefoot::SUREFOOT_ISA {

// What one instruction adds to a sum: the product of an input, or those of a pair in bfloat16.
struct FloatTerms : ExactInputs<1> {
  template <class Codes>
  static SUREFOOT_INLINE Vec expand(const char* line, int term) {
    return Codes::floats(line, term);
  }
  static SUREFOOT_INLINE Register accumulate(Register a, Register b, Register c) { return multiply_add(a, b, c); }
};

#ifdef SUREFOOT_BF16_DOT
struct PairTerms : FloatLines<BFloat16> {
  template <class Codes>
  static SUREFOOT_INLINE Vec expand(const char* line, int term) {
    return Codes::pairs(line, term);
  }
  static SUREFOOT_INLINE Register accumulate(Register a, Register b, Register c) { return dot_pairs(a, b, c); }
};
#endif

template <class Terms>
class ScaledProduct {
 public:
  static constexpr int kTileRows = SUREFOOT_ISA::kTileRows;

  explicit ScaledProduct(const PackedWeight& weight)
      : weight_(weight),
        strips_(ceil_div(weight.inputs, kScaledStripInputs)),
        groups_(kScaledStripInputs / weight.scaled_group),
        strip_bytes_(weight.lines() / strips_ * kLineBytes),
        scale_bytes_(weight.scale_lines() * kLineBytes),
        panel_bytes_(ptrdiff_t{strips_} * strip_bytes_) {}

  static constexpr int tile_panels(int rows) { return std::max(tile_width(rows), kSharedWidth); }

  struct Room {
    float* packed;    // [strip][row][kStripTerms]
    float* expanded;  // For each panel, a line for each group's scales and then one for each term.
    float* acc;
  };

  Room take_room(int rows, Scratch& scratch) const {
    return {scratch.take<float>(size_t{kStripTerms} * strips_ * rows),
            scratch.take<float>(kSharedWidth * kExpandedLines * kLanes), scratch.take<float>(rows * kAccStride)};
  }

  void pack_activations(std::span<const RowEnds> rows, const Room& room) const {
    for (size_t row = 0; row < rows.size(); ++row) {
      for (int strip = 0; strip < strips_; ++strip) {
        const int first = strip * kScaledStripInputs, count = std::min(kScaledStripInputs, weight_.inputs - first);
        float* packed = room.packed + (strip * rows.size() + row) * kStripTerms;
        if (count < kScaledStripInputs) std::fill_n(packed, kStripTerms, 0.0f);
        Terms::pack_activations(rows[row].input + first, count, packed);
      }
    }
  }

  void multiply(int matrix, std::span<const RowEnds> rows, Range panels, const float* bias, const Room& room) const {
    const int width = tile_panels(static_cast<int>(rows.size()));
    for (int panel = panels.begin; panel < panels.end; panel += width) {
      const Range columns = {panel * kPanelWidth, std::min(weight_.outputs, (panel + width) * kPanelWidth)};
      for (size_t row = 0; row < rows.size(); ++row) std::fill_n(room.acc + row * kAccStride, width * kLanes, 0.0f);
      prefetch_outputs(rows, columns);
      const char* start = weight_.panel(panel, matrix);
      if (weight_.bits == 8) {
        multiply_panels<Codes<8>>(start, static_cast<int>(rows.size()), room);
      } else {
        multiply_panels<Codes<4>>(start, static_cast<int>(rows.size()), room);
      }
      write_out(rows, columns, bias, room.acc);
    }
  }

 private:
  static constexpr int kStripTerms = kScaledStripInputs / Terms::kStepInputs;
  static constexpr int kMostGroups = kScaledStripInputs / kGroupInputs;
  static constexpr int kExpandedLines = kMostGroups + kStripTerms;
  static constexpr int kDirectRows = 4;
  static constexpr int kShortestShared = (kTileRows + 1) / 2;  // As the rows are cut into tiles of nearly one height.
  static constexpr int kSharedWidth = tile_width(kTileRows);
  static constexpr int kBytesAhead = 8192;  // Of all the panels of a tile together.

  // The two places from which a tile reads weights.
  template <class Codes>
  struct Stored : Codes {
    static constexpr int kLineTerms = Codes::kLineInputs / Terms::kStepInputs;
    static SUREFOOT_INLINE Vec term(const char* line, int index) { return Terms::template expand<Codes>(line, index); }
  };

  struct Expanded {
    static constexpr int kLineTerms = 1;
    static SUREFOOT_INLINE Vec term(const char* line, int) { return load(reinterpret_cast<const float*>(line)); }
    static SUREFOOT_INLINE Vec scales(const char* strip, int group) { return term(strip + group * kLineBytes, 0); }
  };

  // One strip of each of a tile's panels, and the bytes of a later one that are fetched meanwhile.
  struct Strips {
    const char* start;
    ptrdiff_t stride;
    int scale_bytes;
    uintptr_t prefetch;  // An integer, as it may point past the weights.
    int prefetch_bytes;
  };

  template <class Codes>
  void multiply_panels(const char* start, int rows, const Room& room) const {
    const int width = tile_panels(rows), strips_ahead = ceil_div(kBytesAhead, width * strip_bytes_);
    for (int strip = 0; strip < strips_; ++strip) {
      const int later = strip + strips_ahead;
      const ptrdiff_t ahead = later / strips_ * width * panel_bytes_ + later % strips_ * strip_bytes_;
      const Strips stored = {start + strip * strip_bytes_, panel_bytes_, scale_bytes_,
                             reinterpret_cast<uintptr_t>(start) + ahead, strip_bytes_};
      const float* packed = room.packed + ptrdiff_t{strip} * rows * kStripTerms;
      if (rows <= kDirectRows) {
        add_tile<1, kDirectRows, Stored<Codes>>(rows, stored, packed, room.acc);
      } else {
        share_strips<Stored<Codes>>(stored, packed, rows, room);
      }
    }
  }

  // The expansion and each tile take equal parts of the prefetching.
  template <class Source>
  void share_strips(Strips strips, const float* packed, int rows, const Room& room) const {
    const Tiling tiling{rows};
    strips.prefetch_bytes = ceil_div(strips.prefetch_bytes, 1 + tiling.count);
    expand<Source>(strips, room.expanded);
    strips.start = reinterpret_cast<const char*>(room.expanded);
    strips.stride = kExpandedLines * kLineBytes;
    strips.scale_bytes = kMostGroups * kLineBytes;
    for (int tile = 0; tile < tiling.count; ++tile) {
      const int row = tiling.first_row(tile);
      strips.prefetch += strips.prefetch_bytes;
      add_tile<kShortestShared, kTileRows, Expanded>(tiling.height(tile), strips, packed + row * kStripTerms,
                                                     room.acc + row * kAccStride);
    }
  }

  template <class Source>
  [[gnu::noinline]] void expand(const Strips& strips, float* expanded) const {
    constexpr int kLines = kStripTerms / Source::kLineTerms;
    const int prefetch_step = ceil_div(strips.prefetch_bytes, kLines);
    for (int panel = 0; panel < kSharedWidth; ++panel, expanded += kExpandedLines * kLanes) {
      const char* strip = strips.start + panel * strips.stride;
      for (int group = 0; group < groups_; ++group) store(expanded + group * kLanes, Source::scales(strip, group));
      const char* line = strip + strips.scale_bytes;
      uintptr_t prefetch = strips.prefetch + panel * panel_bytes_;
      SUREFOOT_KEEP_LOOP
      for (int first = 0; first < kStripTerms; first += Source::kLineTerms) {
        __builtin_prefetch(reinterpret_cast<const void*>(prefetch));
        SUREFOOT_UNROLL
        for (int i = 0; i < Source::kLineTerms; ++i) {
          store(expanded + (kMostGroups + first + i) * kLanes, Source::term(line, i));
        }
        line += kLineBytes;
        prefetch += prefetch_step;
      }
    }
  }

  template <int FewestRows, int Rows, class Source>
  void add_tile(int rows, const Strips& strips, const float* packed, float* acc) const {
    if constexpr (Rows > FewestRows) {
      if (rows < Rows) return add_tile<FewestRows, Rows - 1, Source>(rows, strips, packed, acc);
    }
    add_strips<Rows, tile_panels(Rows), Source>(strips, packed, acc);
  }

  template <int Rows, int Width, class Source>
  [[gnu::noinline]] void add_strips(const Strips& strips, const float* packed, float* acc) const {
    constexpr int kLines = kStripTerms / Source::kLineTerms;
    const ptrdiff_t stride = std::is_same_v<Source, Expanded> ? kExpandedLines * kLineBytes : panel_bytes_;
    const ptrdiff_t panel_bytes = panel_bytes_;
    const int groups = groups_, group_lines = kLines / groups, prefetch_step = ceil_div(strips.prefetch_bytes, kLines);
    const char* line = strips.start + strips.scale_bytes;
    uintptr_t prefetch = strips.prefetch;
    for (int group = 0; group < groups; ++group) {
      MicroKernel<Rows, Width> tile(nullptr, 0);
      SUREFOOT_KEEP_LOOP
      for (int left = group_lines; left > 0; --left) {
        SUREFOOT_UNROLL
        for (int term = 0; term < Source::kLineTerms; ++term) {
          tile.add(
              packed++, kStripTerms,
              [&](int i) __attribute__((always_inline)) { return Source::term(line + i * stride, term); },
              [](Register a, Register b, Register c) { return Terms::accumulate(a, b, c); });
        }
        SUREFOOT_UNROLL
        for (int i = 0; i < Width; ++i) __builtin_prefetch(reinterpret_cast<const void*>(prefetch + i * panel_bytes));
        line += kLineBytes;
        prefetch += prefetch_step;
      }
      SUREFOOT_UNROLL
      for (int i = 0; i < Width; ++i) {
        const Vec scales = Source::scales(strips.start + i * stride, group);
        SUREFOOT_UNROLL
        for (int row = 0; row < Rows; ++row) {
          float* sum = acc + row * kAccStride + i * kLanes;
          store(sum, fma(tile.acc[row][i], scales, load(sum)));
        }
      }
    }
  }

  const PackedWeight weight_;
  const int strips_;
  const int groups_;  // In a strip.
  const int strip_bytes_;
  const int scale_bytes_;
  const ptrdiff_t panel_bytes_;
};

}  // namespace surefoot::SUREFOOT_ISA
