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

// Panels of 16 outputs, each a run of 64-byte lines along the inputs, padded with zeros to a multiple of 4 panels.
// A line is [16] of float32 for one input; for two inputs it is [2][16] of float16 or [16][2] of bfloat16.
struct PackedWeight {
  const void* data;
  Dtype dtype;
  int outputs;
  int inputs;
  int lines;
  int matrices = 1;  // A stack has several, one after the other.

  int panels() const { return round_up(ceil_div(outputs, kPanelWidth), kPanelMultiple); }

  template <class Element>
  float at(int output, int input) const {
    const int lane = output % kPanelWidth;
    const Element* panel =
        static_cast<const Element*>(data) + ptrdiff_t{output / kPanelWidth} * lines * (kLineBytes / sizeof(Element));
    const bool paired = std::is_same_v<Element, BFloat16>;
    return widen(panel[paired ? (input / 2 * kPanelWidth + lane) * 2 + input % 2 : input * kPanelWidth + lane]);
  }
};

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
