// The arguments of the kernels that a model calls. backends/interface.py says what each computes.
#pragma once

#include <type_traits>

#include "kernels/views.h"
#include "simd/narrow.h"

namespace surefoot {

enum class Dtype { kFloat32, kBFloat16, kFloat16 };

// Calls `function` with a value of the element type that `dtype` names.
template <class Function>
auto with_element_type(Dtype dtype, Function function) {
  if (dtype == Dtype::kBFloat16) return function(BFloat16{});
  if (dtype == Dtype::kFloat16) return function(Float16{});
  return function(float{});
}

constexpr int kPanelWidth = 16;
constexpr int kPanelMultiple = 4;
constexpr int kLineBytes = 64;

// Each group of 32 quantized weights along the inputs has a scale, and two groups make a strip.
constexpr int kGroupInputs = 32;
constexpr int kStripInputs = 2 * kGroupInputs;

constexpr int strip_lines(int bits) { return 1 + kStripInputs * kPanelWidth * bits / 8 / kLineBytes; }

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
struct PackedWeight {
  void* data;
  Dtype dtype;  // Unless it is quantized.
  int outputs;
  int inputs;
  int bits = 0;      // 8 or 4 if it is quantized.
  int matrices = 1;  // A stack has several, one after the other.

  int panels() const { return round_up(ceil_div(outputs, kPanelWidth), kPanelMultiple); }

  // Of each panel.
  int lines() const {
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
    const int level = Bits == 8 ? byte : (byte >> (place & 4) & 15) - 8;
    return static_cast<float>(level) * read(BFloat16{}, strip, lane, place / kGroupInputs);
  }
};

// Calls `function` with a value of a float type, or of `Quantized`.
template <class Function>
auto with_weight_type(const PackedWeight& weight, Function function) {
  if (weight.bits == 8) return function(Quantized<8>{});
  if (weight.bits == 4) return function(Quantized<4>{});
  return with_element_type(weight.dtype, function);
}

// Keys are [blocks][heads][head_dim][block_size], so that a vector holds 16 tokens.
// Values are [blocks][heads][block_size][head_dim rounded up to 16]. The block size is a multiple of 16.
struct PagedCache {
  void* keys;
  void* values;
  Dtype dtype;
  int blocks;
  int block_size;
  int heads;
  int head_dim;

  int value_width() const { return round_up(head_dim, kPanelWidth); }
  ptrdiff_t key_offset(int block, int head, int token) const {
    return (ptrdiff_t{block} * heads + head) * head_dim * block_size + token;
  }
  ptrdiff_t value_offset(int block, int head, int token) const {
    return ((ptrdiff_t{block} * heads + head) * block_size + token) * value_width();
  }
};

// Fills one matrix of `weight`, which holds zeros, from contiguous [outputs][inputs].
struct PackArgs {
  const void* source;
  Dtype source_dtype;  // The weight's own, unless that is quantized.
  PackedWeight weight;
  int matrix;
};

struct EmbedArgs {
  Column<int32_t> token_ids;
  PackedWeight table;
  Matrix<float> out;
  LiveRows live;
};

struct LinearArgs {
  Matrix<float> input;
  PackedWeight weight;
  const float* bias;  // May be null.
  Matrix<float> out;
  LiveRows live;
};

struct GroupedLinearArgs {
  Slices<float> input;
  PackedWeight stack;
  Matrix<int32_t> chosen;
  Slices<float> out;
  LiveRows live;
};

struct AddNormArgs {
  Matrix<float> hidden;  // May be empty.
  Matrix<float> residual;
  const float* weight;
  float epsilon;
  Matrix<float> out;
  LiveRows live;
};

struct HeadNormArgs {
  Matrix<float> heads;
  const float* weight;
  int head_dim;
  float epsilon;
  LiveRows live;
};

struct AddArgs {
  Matrix<float> first;  // May be empty.
  Matrix<float> second;
  float scale;
  Matrix<float> out;
  LiveRows live;
};

struct GatedSiluArgs {
  Matrix<float> gate_up;
  Matrix<float> out;
  LiveRows live;
};

struct GateArgs {
  Matrix<float> values;
  Matrix<float> gates;  // As wide as the values, or one column.
  bool silu;
  LiveRows live;
};

struct GatherArgs {
  Matrix<float> source;
  Column<int32_t> indices;
  Matrix<float> out;
  LiveRows live;
};

struct RopeCacheArgs {
  Matrix<float> qkv;
  Matrix<float> rope_table;
  Column<int32_t> positions;
  Column<int32_t> slots;
  PagedCache cache;
  LiveRows live;
};

struct AttentionArgs {
  Matrix<float> queries;
  PagedCache cache;
  Column<int32_t> request_rows;
  Column<int32_t> query_starts;
  Column<int32_t> positions;
  Matrix<int32_t> block_table;
  float scale;
  bool causal;  // If not, a query sees up to the last token of its request in this step.
  int window;   // If positive, a query sees only keys less than this far from it.
  Matrix<float> out;
};

}  // namespace surefoot
