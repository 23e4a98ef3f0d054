// The layouts of packed weights.
#pragma once

#include <type_traits>

#include "runtime/views.h"
#include "simd/float16.h"

namespace surefoot {

constexpr int kPanelWidth = kLanes;
constexpr int kPanelMultiple = 4;

// Each group of 32 quantized weights along the inputs has a scale, and two groups make a strip.
constexpr int kGroupInputs = 32;
constexpr int kStripInputs = 2 * kGroupInputs;

// A strip of FP8 or MXFP4 weights is one to four groups.
constexpr int kScaledStripInputs = 128;

constexpr int strip_lines(int bits) { return 1 + kStripInputs * kPanelWidth * bits / 8 / kLineBytes; }

// The dot product that a GEMM is built on.
enum class Dot { kFloat, kBFloat16, kInteger };

template <int Bits>
struct Quantized {
  static constexpr int kBits = Bits;
};

// Panels of 16 outputs, each a run of 64-byte lines along the inputs, padded with zeros to a multiple of 4 panels.
// A line is [16] of float32 for one input; for two inputs it is [2][16] of float16 or [16][2] of bfloat16.
//
// A quantized panel is a run of strips. A strip's first line has its scales, as [16][2] of bfloat16, and the others
// are [16][4] of bytes. With 8 bits, a line has four inputs, signed. With 4 bits it has eight, each 8 above its value:
// the first four in the low halves of the bytes.
//
// A panel of FP8 or MXFP4 is a run of strips too. An output's part of a strip is its scales (float32 with FP8, e8m0
// with MXFP4) and then its codes, in the checkpoint's order. Those bytes are cut into 16-bit words and laid out as
// float16 is, so that is how such a weight is packed.
struct PackedWeight {
  void* data;
  Dtype dtype;  // With FP8 or MXFP4, what the inputs may be rounded to. Integers have none.
  int outputs;
  int inputs;
  int bits = 0;          // 8 or 4 if it is quantized.
  int scaled_group = 0;  // If it is FP8 or MXFP4, the inputs that share a scale.
  int matrices = 1;      // A stack has several, one after the other.

  bool has_integers() const { return bits && !scaled_group; }
  Dot dot() const { return has_integers() ? Dot::kInteger : dtype == Dtype::kBFloat16 ? Dot::kBFloat16 : Dot::kFloat; }

  // Of each strip of FP8 or MXFP4.
  int scale_lines() const { return bits == 8 ? kScaledStripInputs / scaled_group : 1; }

  int panels() const { return round_up(ceil_div(outputs, kPanelWidth), kPanelMultiple); }

  // Of each panel.
  int lines() const {
    if (scaled_group) return ceil_div(inputs, kScaledStripInputs) * (scale_lines() + kScaledStripInputs * bits / 32);
    if (bits) return ceil_div(inputs, kStripInputs) * strip_lines(bits);
    return dtype == Dtype::kFloat32 ? inputs : ceil_div(inputs, 2);
  }

  char* panel(int index, int matrix = 0) const {
    return static_cast<char*>(data) + (ptrdiff_t{matrix} * panels() + index) * lines() * kLineBytes;
  }

  // Writes the weights of one output as floats. `Element` is the type that `with_weight_type` gives.
  template <class Element>
  void read_row(int output, float* row) const {
    const char* start = panel(output / kPanelWidth);
    for (int input = 0; input < inputs; ++input) row[input] = read(Element{}, start, output % kPanelWidth, input);
  }

 private:
  template <class Float>
  static float read(Float, const char* panel, int lane, int input) {
    const bool paired = std::is_same_v<Float, BFloat16>;
    const int index = paired ? (input / 2 * kPanelWidth + lane) * 2 + input % 2 : input * kPanelWidth + lane;
    return widen(reinterpret_cast<const Float*>(panel)[index]);
  }

  template <int Bits>
  static float read(Quantized<Bits>, const char* panel, int lane, int input) {
    const char* strip = panel + input / kStripInputs * strip_lines(Bits) * kLineBytes;
    const int place = input % kStripInputs;
    const int byte = static_cast<int8_t>(strip[(1 + place * Bits / 32) * kLineBytes + lane * 4 + place % 4]);
    const int quant = Bits == 8 ? byte : (byte >> (place & 4) & 15) - 8;
    return static_cast<float>(quant) * read(BFloat16{}, strip, lane, place / kGroupInputs);
  }
};

// Calls `function` with a value of a float type, or of `Quantized`.
template <class Function>
auto with_weight_type(const PackedWeight& weight, Function function) {
  if (weight.bits == 8) return function(Quantized<8>{});
  if (weight.bits == 4) return function(Quantized<4>{});
  return with_element_type(weight.dtype, function);
}

}  // namespace surefoot
