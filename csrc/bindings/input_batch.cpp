#include "bindings/operands.h"

namespace surefoot {

RequestTable request_table(Operands& op, const Operand& requests) {
  const Fields fields{op, requests};
  RequestTable table;
  fields.read(table.tokens, "tokens", kAny);
  const int rows = table.tokens.rows;
  fields.read(table.block_table, "block_table", rows);
  fields.read(table.bias_ids, "bias_ids", rows);
  fields.read(table.bias_values, "bias_values", rows, table.bias_ids.columns);
  fields.read(table.stop_ids, "stop_ids", rows);
  fields.read(table.bad_words, "bad_words", rows);
  fields.read(table.logprob_token_ids, "logprob_token_ids", rows);
  fields.read(table.survival, "survival", rows);
  fields.read(table.masks, "masks", rows);
  fields.read(table.num_tokens, "num_tokens", rows);
  fields.read(table.num_drafts, "num_drafts", rows);
  fields.read(table.num_looked_up, "num_looked_up", rows);
  fields.read(table.prompt_len, "prompt_len", rows);
  fields.read(table.min_len, "min_len", rows);
  fields.read(table.max_len, "max_len", rows);
  fields.read(table.draft_max_len, "draft_max_len", rows);
  fields.read(table.reply_owner, "reply_owner", rows);
  fields.read(table.top_k, "top_k", rows);
  fields.read(table.num_logprobs, "num_logprobs", rows);
  fields.read(table.logprob_flags, "logprob_flags", rows);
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

InputBatch input_batch(Operands& op, const Operand& batch, const RequestTable& table) {
  const Fields fields{op, batch};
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

RaggedBatch ragged_batch(Operands& op, const Operand& batch, int tokens) {
  const auto request_rows = op.column<int32_t>("request_rows", batch.attr("request_rows"));
  return {request_rows, op.column<int32_t>("query_starts", batch.attr("query_starts"), request_rows.size + 1),
          op.column<int32_t>("positions", batch.attr("positions"), tokens)};
}

PrepareInputsArgs bind_prepare_inputs(Operands& op) {
  const auto [requests, step, block_size, slab_rows, verify] = op.arguments<5>();
  PrepareInputsArgs args;
  args.block_size = block_size.as_int();
  args.slab_rows = slab_rows.as_int();
  op.require(args.block_size > 0 && args.slab_rows > 0, "block_size and slab_rows", "must be positive");
  args.requests = request_table(op, requests);
  args.step = input_batch(op, step, args.requests);
  args.verify = verify.as_bool();
  return args;
}

AcceptArgs bind_accept(Operands& op) {
  const auto [requests, step, sampled, outcomes] = op.arguments<4>();
  AcceptArgs args;
  args.requests = request_table(op, requests);
  args.step = input_batch(op, step, args.requests);
  args.sampled = op.column<int32_t>("sampled", sampled);
  args.outcomes = op.matrix<int32_t>("outcomes", outcomes, args.step.request_rows.size, kOutcomeColumns);
  return args;
}

}  // namespace surefoot
