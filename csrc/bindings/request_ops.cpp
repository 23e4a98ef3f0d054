// The ops that read and advance the request table.
#include "bindings/operands.h"
#include "kernels/requests.h"

namespace surefoot {
namespace {

using nb::handle;
constexpr int kAny = Operands::kAny;

// Reads the tensor attributes of a Python object into views.
struct Fields {
  Operands& op;
  handle owner;

  template <class T>
  void read(Column<T>& view, const char* name, int size) const {
    view = op.column<T>(name, owner.attr(name), size);
  }

  template <class T>
  void read(Matrix<T>& view, const char* name, int rows, int columns = kAny) const {
    view = op.matrix<T>(name, owner.attr(name), rows, columns);
  }
};

RequestTable request_table(Operands& op, handle requests) {
  const Fields fields{op, requests};
  RequestTable table;
  fields.read(table.tokens, "tokens", kAny);
  const int rows = table.tokens.rows;
  fields.read(table.block_table, "block_table", rows);
  fields.read(table.bias_ids, "bias_ids", rows);
  fields.read(table.bias_values, "bias_values", rows, table.bias_ids.columns);
  fields.read(table.stop_ids, "stop_ids", rows);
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
  fields.read(table.masked, "masked", rows);
  fields.read(table.temperature, "temperature", rows);
  fields.read(table.top_p, "top_p", rows);
  fields.read(table.min_p, "min_p", rows);
  fields.read(table.repetition_penalty, "repetition_penalty", rows);
  fields.read(table.frequency_penalty, "frequency_penalty", rows);
  fields.read(table.presence_penalty, "presence_penalty", rows);
  return table;
}

StepLayout step_layout(Operands& op, handle layout, const RequestTable& table) {
  const Fields fields{op, layout};
  StepLayout step;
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

Graph prepare(const KernelSet&, handle requests, handle step, int block_size, int slab_rows, bool verify) {
  Operands op("prepare");
  op.require(block_size > 0 && slab_rows > 0, "block_size and slab_rows", "must be positive");
  const RequestTable table = request_table(op, requests);
  return op.finish(make_prepare({table, step_layout(op, step, table), block_size, slab_rows, verify}));
}

Graph sample(const KernelSet& kernels, handle logits, handle requests, handle logit_requests, handle logit_positions,
             handle samples, handle live) {
  Operands op("sample");
  SampleArgs args;
  args.logits = op.matrix<float>("logits", logits);
  op.require(args.logits.columns > 0, "logits", "must have columns");
  const int rows = args.logits.rows;
  args.requests = request_table(op, requests);
  args.logit_requests = op.column<int32_t>("logit_requests", logit_requests, rows);
  args.logit_positions = op.column<int32_t>("logit_positions", logit_positions, rows);
  const Fields fields{op, samples};
  fields.read(args.token_ids, "token_ids", rows);
  fields.read(args.logprobs, "logprobs", rows);
  fields.read(args.logprob_ids, "logprob_ids", rows, args.logprobs.columns);
  args.live = op.live_rows(live, rows);
  return op.finish(kernels.sample(args));
}

AdvanceArgs advance_args(Operands& op, handle requests, handle step, handle sampled) {
  const RequestTable table = request_table(op, requests);
  return {table, step_layout(op, step, table), op.column<int32_t>("sampled", sampled)};
}

Graph accept(const KernelSet&, handle requests, handle step, handle sampled, handle outcomes) {
  Operands op("accept");
  const AdvanceArgs args = advance_args(op, requests, step, sampled);
  return op.finish(
      make_accept(args, op.matrix<int32_t>("outcomes", outcomes, args.step.request_rows.size, kOutcomeColumns)));
}

Graph append_draft(const KernelSet&, handle requests, handle step, handle sampled) {
  Operands op("append_draft");
  return op.finish(make_append_draft(advance_args(op, requests, step, sampled)));
}

Graph ngram(const KernelSet&, handle requests, handle request_rows, int shortest, int longest, int num_drafts) {
  Operands op("ngram");
  op.require(0 < shortest && shortest <= longest && num_drafts > 0, "the lengths", "must be positive and in order");
  return op.finish(make_ngram(
      {request_table(op, requests), op.column<int32_t>("request_rows", request_rows), shortest, longest, num_drafts}));
}

}  // namespace

void bind_request_ops(nb::class_<KernelSet>& kernels) {
  kernels.def("prepare", prepare)
      .def("sample", sample)
      .def("accept", accept)
      .def("append_draft", append_draft)
      .def("ngram", ngram);
}

}  // namespace surefoot
