// Prompt lookup: find where the history's last tokens occurred before, and draft what followed there.
#include "ops/requests.h"

namespace surefoot {
namespace {

class Ngram final : public Kernel {
 public:
  explicit Ngram(const NgramArgs& args) : args_(args) {}

  int plan(int) override { return args_.request_rows.size; }

  void run(int entry, Scratch&) const override {
    if (args_.request_rows[entry] < 0) return;
    const RequestTable& requests = args_.requests;
    const int row = requests.row(args_.request_rows[entry]);
    int32_t* tokens = requests.tokens[row];
    const int length = checked("the request's length", requests.num_tokens[row], requests.tokens.columns + 1);
    const int room = std::min(requests.max_len[row], requests.tokens.columns) - length;
    const auto [source, matched] = best_match(tokens, length);
    // A short match is weak evidence, and every draft costs the target a row.
    const int earned = matched == args_.longest ? args_.num_drafts : std::min(args_.num_drafts, 1 + matched);
    const int count = source == 0 ? 0 : std::clamp(room, 0, earned);
    // The copy may run into its own output, which continues a short cycle.
    for (int i = 0; i < count; ++i) tokens[length + i] = tokens[source + i];
    requests.num_drafts[row] = count;
  }

 private:
  struct Match {
    int end;  // 0 if there is none.
    int length;
  };

  // The longest, and of equals the latest.
  Match best_match(const int32_t* tokens, int length) const {
    int best_length = args_.shortest - 1, best_end = 0;
    for (int end = length - 1; end > 0 && best_length < args_.longest; --end) {
      const int limit = std::min(end, args_.longest);
      int matched = 0;
      while (matched < limit && tokens[end - 1 - matched] == tokens[length - 1 - matched]) ++matched;
      if (matched <= best_length) continue;
      best_length = matched;
      best_end = end;
    }
    return {best_end, best_length};
  }

  const NgramArgs args_;
};

}  // namespace

KernelPtr make_ngram(const NgramArgs& args) { return std::make_unique<Ngram>(args); }

}  // namespace surefoot
