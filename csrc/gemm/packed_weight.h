// Weights as the GEMMs read them. Each is cut into panels of 16 outputs, padded with zeros to a multiple of 4 panels.
// A panel is a run of strips along the inputs, and a strip is a few 64-byte lines, laid out as the format's file in
// formats/ says.
#pragma once

#include "runtime/views.h"
#include "simd/float16.h"

namespace surefoot {

constexpr int kPanelWidth = kLanes;
constexpr int kPanelMultiple = 4;

enum class WeightFormat {
  kFloat32,
  kFloat16,
  kBFloat16,
  kInt8,
  kInt4,
  kFp8Group32,
  kFp8Group64,
  kFp8Group128,
  kMxfp4,
  kInt4Group16,
  kInt4Table,
  kInt5,
  kInt6Group16,
};

// What the header of a strip of integers holds. formats/integer_strip.h has the details.
enum class ScaleLayout { kScales, kScalesAndMins, kScalesAndZeros, kScaleAndZero, kKScales, kKScalesAndMins };

// The dot product that a micro-kernel is built on.
enum class Dot { kFloat, kBFloat16, kInteger };

struct FormatTraits {
  Dtype dtype;  // Of the packed tensor.
  int strip_inputs;
  int header_lines;  // Those of a strip that hold scales.
  int code_lines;
  int group_inputs;  // Those that share a scale.
  Dot dot;
  // Of integers alone.
  ScaleLayout scales = ScaleLayout::kScales;
  Dtype scale_dtype = Dtype::kBFloat16;

  constexpr int strip_lines() const { return header_lines + code_lines; }
  constexpr bool has_k_scales() const {
    return scales == ScaleLayout::kKScales || scales == ScaleLayout::kKScalesAndMins;
  }
  constexpr bool has_zeros() const {
    return scales == ScaleLayout::kScalesAndZeros || scales == ScaleLayout::kScaleAndZero;
  }
  // Whether a group has a min or a zero point of its own.
  constexpr bool has_offsets() const { return scales != ScaleLayout::kScales && scales != ScaleLayout::kKScales; }

  // The same integers under another header.
  constexpr FormatTraits with_scales(ScaleLayout layout, Dtype dtype_of_scales) const {
    FormatTraits traits = *this;
    traits.scales = layout;
    traits.scale_dtype = dtype_of_scales;
    if (traits.has_k_scales()) {
      traits.strip_inputs *= 4;
      traits.code_lines *= 4;
      traits.header_lines = traits.has_offsets() ? 4 : 1 + traits.strip_inputs / group_inputs / 4;
    } else if (layout != ScaleLayout::kScaleAndZero) {
      traits.header_lines = (dtype_of_scales == Dtype::kFloat32 ? 2 : 1) + traits.has_offsets();
    }
    return traits;
  }
};

// In the order of WeightFormat.
constexpr FormatTraits kFormatTraits[] = {
    {Dtype::kFloat32, 1, 0, 1, 0, Dot::kFloat},      // kFloat32
    {Dtype::kFloat16, 2, 0, 1, 0, Dot::kFloat},      // kFloat16
    {Dtype::kBFloat16, 2, 0, 1, 0, Dot::kBFloat16},  // kBFloat16
    {Dtype::kUInt8, 64, 1, 16, 32, Dot::kInteger},   // kInt8
    {Dtype::kUInt8, 64, 1, 8, 32, Dot::kInteger},    // kInt4
    {Dtype::kUInt8, 128, 4, 32, 32, Dot::kFloat},    // kFp8Group32
    {Dtype::kUInt8, 128, 2, 32, 64, Dot::kFloat},    // kFp8Group64
    {Dtype::kUInt8, 128, 1, 32, 128, Dot::kFloat},   // kFp8Group128
    {Dtype::kUInt8, 128, 1, 16, 32, Dot::kFloat},    // kMxfp4
    {Dtype::kUInt8, 64, 1, 8, 16, Dot::kInteger},    // kInt4Group16
    {Dtype::kUInt8, 64, 1, 8, 32, Dot::kInteger},    // kInt4Table
    {Dtype::kUInt8, 64, 1, 10, 32, Dot::kInteger},   // kInt5
    {Dtype::kUInt8, 64, 1, 12, 16, Dot::kInteger},   // kInt6Group16
};

constexpr const FormatTraits& traits_of(WeightFormat format) { return kFormatTraits[static_cast<int>(format)]; }

struct PackedWeight {
  void* data;
  WeightFormat format = WeightFormat::kFloat32;
  int outputs;
  int inputs;
  FormatTraits traits = traits_of(format);
  int matrices = 1;  // A stack has several, one after the other.
  // Has a GEMM of FP8 or MXFP4 round its activations, as that of bfloat16 weights does.
  bool bfloat16_activations = false;

  Dot dot() const { return bfloat16_activations ? Dot::kBFloat16 : traits.dot; }
  bool is_quantized() const { return traits.group_inputs > 0; }
  bool is_block_scaled() const { return is_quantized() && traits.dot != Dot::kInteger; }

  int panels() const { return round_up(ceil_div(outputs, kPanelWidth), kPanelMultiple); }
  // Both of each panel.
  int strips() const { return ceil_div(inputs, traits.strip_inputs); }
  int lines() const { return strips() * traits.strip_lines(); }

  char* panel(int index, int matrix = 0) const {
    return static_cast<char*>(data) + (ptrdiff_t{matrix} * panels() + index) * lines() * kLineBytes;
  }
};

}  // namespace surefoot
