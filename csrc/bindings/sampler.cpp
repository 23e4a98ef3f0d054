#include "bindings/operands.h"

namespace surefoot {

SampleArgs bind_sample(Operands& op) {
  const auto [logits, requests, logit_requests, logit_positions, samples, live] = op.arguments<6>();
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
  return args;
}

}  // namespace surefoot
