// The request table and the batch of one step. Both live on the device, so the host need not wait for a token.
#pragma once

#include <vector>

#include "runtime/views.h"

namespace surefoot {

constexpr int32_t kNoToken = -1;
constexpr int32_t kNoSlot = -1;

struct RequestTable {
  Matrix<int32_t> tokens, block_table, bias_ids, stop_ids, bad_words, masks, logprob_token_ids;
  Matrix<float> bias_values, survival;
  Column<int32_t> num_tokens, num_drafts, num_looked_up, prompt_len, min_len, max_len, draft_max_len, reply_owner;
  Column<int32_t> top_k, num_logprobs, seed_low, seed_high, num_biases, num_stops, bad_words_len, masked;
  Column<int32_t> logprob_flags;
  Column<float> temperature, top_p, min_p, repetition_penalty, frequency_penalty, presence_penalty;

  int row(int index) const { return checked("the request row", index, tokens.rows); }
  int stop_count(int row) const { return checked("the number of stop ids", num_stops[row], stop_ids.columns + 1); }
  int32_t& token(int row, int position) const { return tokens[row][checked("the position", position, tokens.columns)]; }
  int slot(int row, int position, int block_size) const {
    const int block = checked("the request's block", position / block_size, block_table.columns);
    return block_table[row][block] * block_size + position % block_size;
  }
};

// One request's tokens in a step.
struct Sequence {
  int row;  // In the request table.
  Range tokens;
  int position;  // Of the first.

  int end() const { return position + tokens.size(); }
};

struct BatchToken {
  Sequence sequence;
  int index;

  int position() const { return sequence.position + index - sequence.tokens.begin; }
};

// The part of an InputBatch that says which tokens are whose. Each entry is a request, or padding.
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

  // A kernel keeps the list between runs, for its memory.
  void list_tokens(int table_rows, std::vector<BatchToken>& tokens) const {
    tokens.clear();
    for (int entry = 0; entry < request_rows.size; ++entry) {
      const Sequence sequence = at(entry, table_rows);
      for (int index = sequence.tokens.begin; index < sequence.tokens.end; ++index) tokens.push_back({sequence, index});
    }
  }
};

// Spreads `count` live rows over slabs of `slab_size`, from the first on.
inline void count_by_slab(const Column<int32_t>& live, int count, int slab_size) {
  for (int slab = 0; slab < live.size; ++slab) live[slab] = std::clamp(count - slab * slab_size, 0, slab_size);
}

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

  // Counts each request's tokens as computed, and then calls `take_samples(entry, row, logits)` for it.
  template <class TakeSamples>
  void advance(const RequestTable& requests, TakeSamples take_samples) const {
    for (int entry = 0; entry < request_rows.size; ++entry) {
      if (request_rows[entry] < 0) continue;
      const int row = requests.row(request_rows[entry]);
      computed[row] += query_starts[entry + 1] - query_starts[entry];
      take_samples(entry, row, Range{logit_starts[entry], logit_starts[entry + 1]});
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

enum OutcomeColumn { kFirstLogit, kEmitted, kDrafted, kAccepted, kLookedUp, kOutcomeColumns };

struct AcceptArgs {
  RequestTable requests;
  InputBatch step;
  Column<int32_t> sampled;
  Matrix<int32_t> outcomes;  // [entries][kOutcomeColumns]
};

}  // namespace surefoot
