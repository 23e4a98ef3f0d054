#include "ops/input_batch.h"

#include "runtime/kernel.h"

namespace surefoot::SUREFOOT_ISA {
namespace {

class PrepareInputs final : public Kernel {
 public:
  explicit PrepareInputs(const PrepareInputsArgs& args) : args_(args), requests_(args_.requests), step_(args_.step) {}

  void run(int, Scratch&) const override {
    Totals totals;
    step_.query_starts[0] = step_.logit_starts[0] = 0;
    for (int entry = 0; entry < step_.request_rows.size; ++entry) {
      if (step_.request_rows[entry] >= 0) lay_out(entry, totals);
      step_.query_starts[entry + 1] = totals.tokens;
      step_.logit_starts[entry + 1] = totals.logits;
    }
    step_.pad_after(totals.tokens);
    count_by_slab(step_.live_logits, totals.logits, args_.slab_rows);
  }

 private:
  struct Totals {
    int tokens = 0;
    int logits = 0;
  };

  void lay_out(int entry, Totals& totals) const {
    const int row = requests_.row(step_.request_rows[entry]);
    const bool looked_up = args_.verify && requests_.num_drafts[row] == 0;
    const int known = requests_.num_tokens[row] + (looked_up ? requests_.num_looked_up : requests_.num_drafts)[row];
    // A drafter has computed past the newest token whenever one of its drafts was rejected.
    const int begin = step_.computed[row] = std::min(step_.computed[row], known - 1);
    const int end =
        std::min({known, begin + step_.planned_lens[entry], step_.slot_limits[entry], requests_.max_len[row] - 1});
    const int first_sampled = (args_.verify ? requests_.num_tokens[row] : known) - 1;
    for (int position = begin; position < end; ++position) {
      const int token = checked("the step's token", totals.tokens++, step_.token_ids.size);
      step_.token_ids[token] = requests_.token(row, position);
      step_.positions[token] = position;
      step_.slots[token] = requests_.slot(row, position, args_.block_size);
      if (position < first_sampled) continue;
      const int logit = checked("the step's logit row", totals.logits++, step_.logit_tokens.size);
      step_.logit_tokens[logit] = token;
      step_.logit_requests[logit] = row;
      step_.logit_positions[logit] = position + 1;
    }
  }

  const PrepareInputsArgs args_;
  const RequestTable& requests_;
  const InputBatch& step_;
};

void accept(const AcceptArgs& args) {
  const RequestTable& requests = args.requests;
  const auto is_stop = [&](int row, int token) {
    return std::count(requests.stop_ids[row], requests.stop_ids[row] + requests.stop_count(row), token) > 0;
  };
  args.step.advance(requests, [&](int entry, int row, Range logits) {
    int32_t& length = requests.num_tokens[row];
    const bool looked_up = logits.size() > 1 && requests.num_drafts[row] == 0;
    int emitted = 0, accepted = 0;
    for (bool going = logits.size() > 0; going;) {
      const int token = args.sampled.at("the logit row", logits.begin + emitted++);
      const bool matches = emitted < logits.size() && requests.token(row, length) == token;
      requests.token(row, length++) = token;
      accepted += matches;
      // The step already queued behind this one then finds nothing to do for the request.
      if (token == kNoToken || is_stop(row, token)) requests.max_len[row] = length;
      going = matches && length < requests.max_len[row];
    }
    if (emitted > 0) {
      args.step.computed[row] = length - 1;
      requests.num_drafts[row] = requests.num_looked_up[row] = 0;
    }
    int32_t* outcome = args.outcomes[entry];
    outcome[kFirstLogit] = logits.begin;
    outcome[kEmitted] = emitted;
    outcome[kDrafted] = std::max(0, logits.size() - 1);
    outcome[kAccepted] = accepted;
    outcome[kLookedUp] = looked_up;
  });
}

}  // namespace

KernelPtr make_prepare_inputs(const PrepareInputsArgs& args) { return std::make_unique<PrepareInputs>(args); }

KernelPtr make_accept(const AcceptArgs& args) { return single_task<accept>(args); }

}  // namespace surefoot::SUREFOOT_ISA
