// The ops that read and advance the request table.
#include "bindings/tables.h"
#include "ops/requests.h"

namespace surefoot {
namespace {

using nb::handle;

Graph prepare_inputs(const KernelSet&, handle requests, handle step, int block_size, int slab_rows, bool verify) {
  Operands op("prepare");
  op.require(block_size > 0 && slab_rows > 0, "block_size and slab_rows", "must be positive");
  const RequestTable table = request_table(op, requests);
  return op.finish(make_prepare_inputs({table, input_batch(op, step, table), block_size, slab_rows, verify}));
}

Graph sample(const KernelSet& kernels, handle logits, handle requests, handle logit_requests, handle logit_positions,
             handle samples, handle live) {
  Operands op("sample");
  SampleArgs args;
  args.logits = op.activations("logits", logits);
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
  return {table, input_batch(op, step, table), op.column<int32_t>("sampled", sampled)};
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
  kernels.def("prepare", prepare_inputs)
      .def("sample", sample)
      .def("accept", accept)
      .def("append_draft", append_draft)
      .def("ngram", ngram);
}

}  // namespace surefoot
