// The layers that keep a recurrent state for each request: the short convolution and the gated delta rule.
#pragma once

#include <optional>

#include "ops/common/ring_buffer.h"

namespace surefoot {

// For each request, the positions that its state had taken in before this step, and will have taken in after it.
struct StateMarks {
  Column<int32_t> held, settled;
};

struct MarkStateArgs {
  RaggedBatch step;
  Column<int32_t> num_tokens;
  int lag;
  StateMarks marks;
};

struct CausalConv1dArgs {
  RingBuffer inputs;
  Matrix<float> weight;  // [conv_kernel_size][channels]. The last row is for the token itself.
  bool silu;
  RaggedBatch step;
  Matrix<float> out;
};

// A head's part of a slot is its matrix [key_dim][value_dim], then a ring of unsettled updates, indexed by position.
// An update is a key, a value, the decays and beta.
struct GatedDeltaRuleArgs {
  Matrix<float> qkv;
  Matrix<float> beta_logits;
  Matrix<float> decay_logits;
  const float* decay_rates;
  const float* decay_bias;
  std::optional<float> decay_bound;
  int key_dim;
  Slices<float> state;
  StateMarks marks;
  RaggedBatch step;
  Matrix<float> out;

  int heads() const { return beta_logits.columns; }
  int value_dim() const { return out.columns / heads(); }
  int key_heads() const { return (qkv.columns - out.columns) / (2 * key_dim); }
  int decays() const { return decay_logits.columns / heads(); }
  int update_size() const { return key_dim + value_dim() + decays() + 1; }
  int ring() const { return (state.columns - key_dim * value_dim()) / update_size(); }
};

}  // namespace surefoot
