// The arguments of the recurrent kernels. backends/ops/state.py says what each computes.
#pragma once

#include <optional>

#include "runtime/views.h"

namespace surefoot {

// One request's tokens in a step.
struct Sequence {
  int row;
  Range tokens;
  int position;  // Of the first.
};

struct RaggedBatch {
  Column<int32_t> request_rows, query_starts, positions;

  Sequence at(int entry, int table_rows) const {
    const int end = checked("the query end", query_starts[entry + 1], positions.size + 1);
    const int begin = checked("the query start", query_starts[entry], end + 1);
    if (begin == end) return {0, {0, 0}, 0};
    const int position = checked("the position", positions[begin], INT32_MAX - positions.size);
    return {checked("the request row", request_rows[entry], table_rows), {begin, end}, position};
  }

  // Padding comes last.
  int live_entries() const {
    int count = request_rows.size;
    while (count > 0 && query_starts[count - 1] == query_starts[count]) --count;
    return count;
  }
};

struct StateMarks {
  Column<int32_t> held, settled;
};

struct MarkStateArgs {
  RaggedBatch step;
  Column<int32_t> num_tokens;
  int lag;
  StateMarks marks;
};

// A slot of `state` is a ring of the latest inputs: [ring][channels], indexed by position.
struct CausalConv1dArgs {
  Matrix<float> inputs;
  Matrix<float> taps;
  bool silu;
  Slices<float> state;
  RaggedBatch step;
  Matrix<float> out;

  int ring() const { return state.columns / inputs.columns; }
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
