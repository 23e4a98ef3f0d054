#include "ops/requests.h"

namespace surefoot {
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
    for (int slab = 0; slab < step_.live_logits.size; ++slab) {
      step_.live_logits[slab] = std::clamp(totals.logits - slab * args_.slab_rows, 0, args_.slab_rows);
    }
  }

 private:
  struct Totals {
    int tokens = 0;
    int logits = 0;
  };

  void lay_out(int entry, Totals& totals) const {
    const int row = requests_.row(step_.request_rows[entry]);
    const int known = requests_.num_tokens[row] + requests_.num_drafts[row];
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

// Counts each request's tokens as computed, and leaves to a subclass what to do with its samples.
class Advance : public Kernel {
 public:
  explicit Advance(const AdvanceArgs& args) : requests_(args.requests), step_(args.step), sampled_(args.sampled) {}

  void run(int, Scratch&) const final {
    for (int entry = 0; entry < step_.request_rows.size; ++entry) {
      if (step_.request_rows[entry] < 0) continue;
      const int row = requests_.row(step_.request_rows[entry]);
      step_.computed[row] += step_.query_starts[entry + 1] - step_.query_starts[entry];
      take_samples(entry, row, {step_.logit_starts[entry], step_.logit_starts[entry + 1]});
    }
  }

 protected:
  virtual void take_samples(int entry, int row, Range logits) const = 0;

  int32_t sample(int logit) const { return sampled_.at("the logit row", logit); }

  const RequestTable requests_;
  const InputBatch step_;
  const Column<int32_t> sampled_;
};

class Accept final : public Advance {
 public:
  Accept(const AdvanceArgs& args, Matrix<int32_t> outcomes) : Advance(args), outcomes_(outcomes) {}

 private:
  void take_samples(int entry, int row, Range logits) const override {
    int32_t& length = requests_.num_tokens[row];
    int emitted = 0, accepted = 0;
    for (bool going = logits.size() > 0; going;) {
      const int token = sample(logits.begin + emitted++);
      const bool matches = emitted < logits.size() && requests_.token(row, length) == token;
      requests_.token(row, length++) = token;
      accepted += matches;
      // The step already queued behind this one then finds nothing to do for the request.
      if (token == kNoToken || is_stop(row, token)) requests_.max_len[row] = length;
      going = matches && length < requests_.max_len[row];
    }
    if (emitted > 0) {
      step_.computed[row] = length - 1;
      requests_.num_drafts[row] = 0;
    }
    int32_t* outcome = outcomes_[entry];
    outcome[kFirstLogit] = logits.begin;
    outcome[kEmitted] = emitted;
    outcome[kDrafted] = std::max(0, logits.size() - 1);
    outcome[kAccepted] = accepted;
  }

  bool is_stop(int row, int token) const {
    const int32_t* stops = requests_.stop_ids[row];
    return std::count(stops, stops + requests_.stop_count(row), token) > 0;
  }

  const Matrix<int32_t> outcomes_;
};

class AppendDraft final : public Advance {
 public:
  using Advance::Advance;

 private:
  void take_samples(int, int row, Range logits) const override {
    if (logits.size() == 0 || sample(logits.begin) == kNoToken) return;
    requests_.token(row, requests_.num_tokens[row] + requests_.num_drafts[row]++) = sample(logits.begin);
  }
};

}  // namespace

KernelPtr make_prepare_inputs(const PrepareInputsArgs& args) { return std::make_unique<PrepareInputs>(args); }

KernelPtr make_accept(const AdvanceArgs& args, Matrix<int32_t> outcomes) {
  return std::make_unique<Accept>(args, outcomes);
}

KernelPtr make_append_draft(const AdvanceArgs& args) { return std::make_unique<AppendDraft>(args); }

}  // namespace surefoot
