// The state of requests and of one step. The fields are described in backends/ops/requests.py.
#pragma once

#include "runtime/views.h"

namespace surefoot {

constexpr int32_t kNoToken = -1;
constexpr int32_t kNoSlot = -1;

struct RequestTable {
  Matrix<int32_t> tokens, block_table, bias_ids, stop_ids, bad_words, masks;
  Matrix<float> bias_values, survival;
  Column<int32_t> num_tokens, num_drafts, prompt_len, min_len, max_len;
  Column<int32_t> top_k, num_logprobs, seed_low, seed_high, num_biases, num_stops, bad_words_len, masked;
  Column<float> temperature, top_p, min_p, repetition_penalty, frequency_penalty, presence_penalty;

  int row(int index) const { return checked("the request row", index, tokens.rows); }
  int stop_count(int row) const { return checked("the number of stop ids", num_stops[row], stop_ids.columns + 1); }
  int32_t& token(int row, int position) const { return tokens[row][checked("the position", position, tokens.columns)]; }
  int slot(int row, int position, int block_size) const {
    const int block = checked("the request's block", position / block_size, block_table.columns);
    return block_table[row][block] * block_size + position % block_size;
  }
};

struct InputBatch {
  Column<int32_t> request_rows, planned_lens, slot_limits;
  Column<int32_t> computed;
  Column<int32_t> token_ids, positions, slots, query_starts, live_tokens;
  Column<int32_t> logit_tokens, logit_requests, logit_positions, logit_starts, live_logits;

  void pad_after(int live) const {
    live_tokens[0] = live;
    for (int token = live; token < token_ids.size; ++token) {
      token_ids[token] = positions[token] = 0;
      slots[token] = kNoSlot;
    }
  }
};

struct PrepareInputsArgs {
  RequestTable requests;
  InputBatch step;
  int block_size;
  int slab_rows;
  bool verify;
};

struct SampleArgs {
  Matrix<float> logits;
  RequestTable requests;
  Column<int32_t> logit_requests, logit_positions;
  Column<int32_t> token_ids;
  // Column 0 is about the sampled token (its logprob, its rank), the rest about the likeliest. Both may be empty.
  Matrix<float> logprobs;
  Matrix<int32_t> logprob_ids;
  LiveRows live;
};

struct AdvanceArgs {
  RequestTable requests;
  InputBatch step;
  Column<int32_t> sampled;
};

enum OutcomeColumn { kFirstLogit, kEmitted, kDrafted, kAccepted, kOutcomeColumns };

struct NgramArgs {
  RequestTable requests;
  Column<int32_t> request_rows;
  int shortest;
  int longest;
  int num_drafts;
};

}  // namespace surefoot
