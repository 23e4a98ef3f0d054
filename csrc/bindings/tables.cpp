#include "bindings/tables.h"

namespace surefoot {

constexpr int kAny = Operands::kAny;

RequestTable request_table(Operands& op, nb::handle requests) {
  const Fields fields{op, requests};
  RequestTable table;
  fields.read(table.tokens, "tokens", kAny);
  const int rows = table.tokens.rows;
  fields.read(table.block_table, "block_table", rows);
  fields.read(table.bias_ids, "bias_ids", rows);
  fields.read(table.bias_values, "bias_values", rows, table.bias_ids.columns);
  fields.read(table.stop_ids, "stop_ids", rows);
  fields.read(table.bad_words, "bad_words", rows);
  fields.read(table.survival, "survival", rows);
  fields.read(table.masks, "masks", rows);
  fields.read(table.num_tokens, "num_tokens", rows);
  fields.read(table.num_drafts, "num_drafts", rows);
  fields.read(table.prompt_len, "prompt_len", rows);
  fields.read(table.min_len, "min_len", rows);
  fields.read(table.max_len, "max_len", rows);
  fields.read(table.top_k, "top_k", rows);
  fields.read(table.num_logprobs, "num_logprobs", rows);
  fields.read(table.seed_low, "seed_low", rows);
  fields.read(table.seed_high, "seed_high", rows);
  fields.read(table.num_biases, "num_biases", rows);
  fields.read(table.num_stops, "num_stops", rows);
  fields.read(table.bad_words_len, "bad_words_len", rows);
  fields.read(table.masked, "masked", rows);
  fields.read(table.temperature, "temperature", rows);
  fields.read(table.top_p, "top_p", rows);
  fields.read(table.min_p, "min_p", rows);
  fields.read(table.repetition_penalty, "repetition_penalty", rows);
  fields.read(table.frequency_penalty, "frequency_penalty", rows);
  fields.read(table.presence_penalty, "presence_penalty", rows);
  return table;
}

InputBatch input_batch(Operands& op, nb::handle layout, const RequestTable& table) {
  const Fields fields{op, layout};
  InputBatch step;
  fields.read(step.request_rows, "request_rows", kAny);
  fields.read(step.planned_lens, "planned_lens", step.request_rows.size);
  fields.read(step.slot_limits, "slot_limits", step.request_rows.size);
  fields.read(step.query_starts, "query_starts", step.request_rows.size + 1);
  fields.read(step.logit_starts, "logit_starts", step.request_rows.size + 1);
  fields.read(step.computed, "computed", table.tokens.rows);
  fields.read(step.token_ids, "token_ids", kAny);
  fields.read(step.positions, "positions", step.token_ids.size);
  fields.read(step.slots, "slots", step.token_ids.size);
  fields.read(step.live_tokens, "live_tokens", 1);
  fields.read(step.logit_tokens, "logit_tokens", kAny);
  fields.read(step.logit_requests, "logit_requests", step.logit_tokens.size);
  fields.read(step.logit_positions, "logit_positions", step.logit_tokens.size);
  fields.read(step.live_logits, "live_logits", kAny);
  return step;
}

}  // namespace surefoot
