#include "ops/lookup.h"

#include <array>

#include "runtime/kernel.h"

namespace surefoot::SUREFOOT_ISA {
namespace {

constexpr int kCertain = 1024;
constexpr int kNoOwner = 0;
constexpr int kOwnMatches = 32;
constexpr std::array kKeyLens = {2, 5};

int32_t* bucket(const ReplyCache& cache, int owner, const Column<int32_t>& text, int end, int key_len) {
  uint64_t value = owner;
  for (int i = end - key_len; i < end; ++i) value = (value * 1000003 + static_cast<uint32_t>(text[i])) % 0x7FFFFFFF;
  return cache.index[value % cache.index.rows];
}

// The earlier places of one request's last tokens, which vote on its drafts.
class Matches {
 public:
  struct Winner {
    int token = kNoToken;
    int votes = 0;
    int total = 0;  // The votes for all tokens, and those that stand for a token that none has.
  };

  Matches(const LookupArgs& args, const Column<int32_t>& history, int length)
      : args_(args), history_(history), length_(length) {}

  void find_own() {
    std::array<Match, kOwnMatches> best{};
    for (int end = length_ - 1; end > 0; --end) {
      if (history_[end - 1] != history_[length_ - 1]) continue;
      Match& kept = best[end % kOwnMatches];
      if (kept.length == args_.longest) continue;
      if (const Match match = measure(history_, end); match.length > kept.length) kept = match;
    }
    for (const Match& match : best) add(match);
  }

  void find_cached(int owner) {
    const ReplyCache& cache = args_.cache;
    for (const int key_len : kKeyLens) {
      if (owner <= kNoOwner || key_len > length_) return;
      const int32_t* ends = bucket(cache, owner, history_, length_, key_len);
      for (int way = 0; way < kWays; ++way) {
        if (cache.owners.at("the cached position", ends[way]) == owner) add(measure(cache.tokens, ends[way]));
      }
    }
  }

  int longest() const { return longest_; }

  // Those that voted for another token drop out.
  Winner vote(int drafted) {
    std::array<int, kMost> tokens, weights;
    int total = 0;
    for (int i = 0; i < count_; ++i) {
      const Match& match = matches_[i];
      const int length = match.length + drafted;
      tokens[i] = match.text->at("the position of a match", match.end + drafted);
      total += weights[i] = tokens[i] == kNoToken ? 0 : length * length * (match.text == &history_ ? 2 : 1);
    }
    Winner winner;
    for (int i = 0; i < count_; ++i) {
      int votes = 0;
      for (int j = 0; j < count_; ++j) votes += tokens[j] == tokens[i] ? weights[j] : 0;
      if (votes > winner.votes || (votes == winner.votes && tokens[i] < winner.token)) winner = {tokens[i], votes};
    }
    const int voters = count_;
    count_ = longest_ = 0;
    for (int i = 0; i < voters; ++i) {
      if (tokens[i] == winner.token) add(matches_[i]);
    }
    winner.total = total + 2 * (longest_ + drafted) + 8;
    return winner;
  }

 private:
  static constexpr int kMost = kOwnMatches + kKeyLens.size() * kWays;

  struct Match {
    const Column<int32_t>* text;
    int end;
    int length;
  };

  Match measure(const Column<int32_t>& text, int end) const {
    const int limit = std::min({args_.longest, end, length_});
    int length = 0;
    while (length < limit && text[end - 1 - length] == history_[length_ - 1 - length]) ++length;
    return {&text, end, length};
  }

  void add(Match match) {
    if (match.length < args_.shortest) return;
    matches_[count_++] = match;
    longest_ = std::max(longest_, match.length);
  }

  const LookupArgs& args_;
  const Column<int32_t>& history_;
  const int length_;
  std::array<Match, kMost> matches_;
  int count_ = 0;
  int longest_ = 0;
};

class Lookup final : public Kernel {
 public:
  explicit Lookup(const LookupArgs& args) : args_(args) {}

  int plan(int) override { return args_.step.request_rows.size; }

  void run(int entry, Scratch&) const override {
    const RequestTable& requests = args_.requests;
    const InputBatch& step = args_.step;
    if (step.request_rows[entry] < 0 || step.logit_starts[entry] == step.logit_starts[entry + 1]) return;
    const int row = requests.row(step.request_rows[entry]);
    const Column<int32_t> history = {requests.tokens[row], requests.tokens.columns};
    const int length = checked("the request's length", requests.num_tokens[row], history.size + 1);
    const int max_len = requests.max_len[row];
    const int room = std::min(args_.order[kMostDrafts], std::min(max_len, history.size) - 1 - length);
    Matches matches(args_, history, length);
    if (room > 0) {
      matches.find_own();
      matches.find_cached(requests.reply_owner[row]);
    }
    const int most = std::min(room, matches.longest() * args_.spec_factor / kCertain);
    int drafted = 0, expected = 0;
    for (int64_t chance = kCertain; drafted < most; expected += chance) {
      const Matches::Winner winner = matches.vote(drafted);
      chance = chance * winner.votes / winner.total;
      if (winner.token == kNoToken || chance < args_.order[kLeastChance]) break;
      // A match may run into the drafts, which continues a short cycle.
      history[length + drafted++] = winner.token;
    }
    requests.num_looked_up[row] = drafted;
    const bool spares = expected >= args_.order[kSpareAt];
    requests.draft_max_len[row] = std::min(max_len, length + (spares ? 0 : 1 + args_.order[kModelDrafts]));
  }

 private:
  const LookupArgs args_;
};

void cache_reply(const CacheReplyArgs& args) {
  const ReplyCache& cache = args.cache;
  const int first = args.start + 1;
  cache.tokens[args.start] = cache.tokens[first + args.tokens.size] = kNoToken;
  for (int end = 0; end < args.tokens.size; ++end) {
    const int position = first + end;
    cache.tokens[position] = args.tokens[end];
    cache.owners[position] = args.owner;
    for (const int key_len : kKeyLens) {
      if (key_len <= end) bucket(cache, args.owner, args.tokens, end, key_len)[position % kWays] = position;
    }
  }
}

}  // namespace

KernelPtr make_lookup(const LookupArgs& args) { return std::make_unique<Lookup>(args); }

KernelPtr make_cache_reply(const CacheReplyArgs& args) { return single_task<cache_reply>(args); }

}  // namespace surefoot::SUREFOOT_ISA
