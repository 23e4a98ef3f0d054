// One task samples one row, from that row's logits, its request's options and its position alone.
#include "ops/sampler.h"

#include <cmath>
#include <limits>
#include <span>

#include "ops/common/top_k.h"
#include "runtime/kernel.h"
#include "simd/vec.h"

namespace surefoot::SUREFOOT_ISA {
namespace {

// Counter-based: SplitMix64, keyed by seed and position and counted by token id.
class Noise {
 public:
  Noise(uint64_t seed, int position) : key_(draw(draw(seed, 0), position)) {}

  // In (0, 1), and finest near 0, where a draw lets an unlikely token win.
  double uniform(int token) const { return (static_cast<double>(draw(key_, token) >> 32) + 0.5) * 0x1p-32; }
  static constexpr double kSmallestUniform = 0x1p-33;

 private:
  static uint64_t draw(uint64_t key, int counter) {
    uint64_t z = key + (static_cast<uint64_t>(counter) + 1) * 0x9e3779b97f4a7c15u;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9u;
    z = (z ^ z >> 27) * 0x94d049bb133111ebu;
    return z ^ z >> 31;
  }

  uint64_t key_;
};

class RowSampler {
 public:
  RowSampler(const SampleArgs& args, int row, Scratch& scratch)
      : args_(args),
        requests_(args.requests),
        scratch_(scratch),
        row_(row),
        request_(requests_.row(args.logit_requests[row])),
        position_(checked("the sampled position", args.logit_positions[row], requests_.tokens.columns + 1)),
        vocab_(args.logits.columns),
        padded_(round_up(vocab_, kLanes)),
        logits_(args.logits[row]),
        scores_(scratch.take<float>(padded_)) {}

  // kNoToken if a logit is not finite, or no token is allowed.
  int run() {
    if (!copy_logits()) return kNoToken;
    const bool reports = args_.logprobs.columns > 0 && requests_.num_logprobs[request_] >= 0;
    if (reports) report_likeliest();
    const int token = position_ < requests_.prompt_len[request_] ? valid(requests_.token(request_, position_)) : draw();
    if (reports && token != kNoToken) report_sampled(token);
    return token;
  }

 private:
  static constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();
  static constexpr int kRaceTokens = 128;
  static constexpr bool kHashesVectors = kRegisterLanes == 16;  // Only AVX-512 multiplies vectors of 64-bit integers.

  int valid(int token) const { return checked("the token id", token, vocab_); }

  int draw() {
    apply_constraints();
    ban_bad_words();
    apply_penalties();
    return choose();
  }

  bool copy_logits() {
    Vec poison = splat(0);  // Zero times anything but a finite number is NaN.
    for (int i = 0; i < vocab_; i += kLanes) {
      const Vec logits = load(logits_ + i, vocab_ - i);
      store(scores_ + i, logits);
      poison = poison + logits * splat(0);
    }
    std::fill(scores_ + vocab_, scores_ + padded_, kMinusInfinity);
    return sum_lanes(poison) == 0;
  }

  float logprob(int token) const { return logits_[token] - raw_peak_ - log_total_; }

  void report_likeliest() {
    raw_peak_ = max_of(scores_, padded_);
    Vec totals = splat(0);
    for (int i = 0; i < padded_; i += kLanes) totals = totals + exp(load(scores_ + i) - splat(raw_peak_));
    log_total_ = std::log(sum_lanes(totals));
    const int count = checked("the number of logprobs", requests_.num_logprobs[request_],
                              std::min(args_.logprobs.columns, vocab_ + 1));
    const std::span<Candidate> best = find_top_k(scores_, vocab_, count, scratch_);
    std::sort_heap(best.begin(), best.end());
    for (int i = 0; i < count; ++i) {
      args_.logprob_ids[row_][i + 1] = best[i].index;
      args_.logprobs[row_][i + 1] = logprob(best[i].index);
    }
  }

  void report_sampled(int token) const {
    int rank = 1;
    for (int i = 0; i < token; ++i) rank += logits_[i] >= logits_[token];
    for (int i = token + 1; i < vocab_; ++i) rank += logits_[i] > logits_[token];
    args_.logprob_ids[row_][0] = rank;
    args_.logprobs[row_][0] = logprob(token);
  }

  void apply_constraints() {
    if (requests_.masked[request_]) {
      const int words = ceil_div(vocab_, 32);
      const int draft =
          checked("the mask", position_ - requests_.num_tokens[request_], requests_.masks.columns / words);
      const int32_t* mask = requests_.masks[request_] + draft * words;
      for (int token = 0; token < vocab_; ++token) {
        if (!(mask[token / 32] >> token % 32 & 1)) scores_[token] = kMinusInfinity;
      }
    }
    const int biases = checked("the number of biases", requests_.num_biases[request_], requests_.bias_ids.columns + 1);
    for (int i = 0; i < biases; ++i)
      scores_[valid(requests_.bias_ids[request_][i])] += requests_.bias_values[request_][i];
    if (position_ >= requests_.min_len[request_]) return;
    for (int i = 0; i < requests_.stop_count(request_); ++i) {
      scores_[valid(requests_.stop_ids[request_][i])] = kMinusInfinity;
    }
  }

  // A word's last token is banned if the reply ends with the rest of it.
  void ban_bad_words() {
    const int32_t* words = requests_.bad_words[request_];
    const int length =
        checked("the length of the bad words", requests_.bad_words_len[request_], requests_.bad_words.columns + 1);
    const int prompt_len = requests_.prompt_len[request_];
    for (int place = 0; place < length; ++place) {
      const int last = valid(words[place++]);
      bool matches = true;
      for (int before = position_ - 1; place < length && words[place] != kNoToken; ++place, --before) {
        matches = matches && before >= prompt_len && requests_.token(request_, before) == words[place];
      }
      if (matches) scores_[last] = kMinusInfinity;
    }
  }

  // The history holds the drafts too, so a verify row counts those before it and no others.
  void apply_penalties() {
    const float repetition = requests_.repetition_penalty[request_];
    const float frequency = requests_.frequency_penalty[request_];
    const float presence = requests_.presence_penalty[request_];
    if (repetition == 1 && frequency == 0 && presence == 0) return;
    constexpr int kDone = -1;
    const std::span<const int32_t> history(requests_.tokens[request_], position_);
    int* generated = scratch_.take<int>(vocab_);
    for (int token : history) generated[valid(token)] = 0;
    for (int i = std::max(0, requests_.prompt_len[request_]); i < position_; ++i) ++generated[history[i]];
    for (int token : history) {
      if (generated[token] == kDone) continue;
      float& score = scores_[token];
      score = score > 0 ? score / repetition : score * repetition;
      if (generated[token] > 0) score = score - frequency * static_cast<float>(generated[token]) - presence;
      generated[token] = kDone;
    }
  }

  int choose() {
    const float peak = max_of(scores_, padded_);
    if (!std::isfinite(peak)) return kNoToken;
    const int likeliest = static_cast<int>(std::find(scores_, scores_ + vocab_, peak) - scores_);
    const float temperature = requests_.temperature[request_];
    if (!(temperature > 0)) return likeliest;
    keep_top_k();
    for (int i = 0; i < padded_; i += kLanes) {
      store(scores_ + i, exp((load(scores_ + i) - splat(peak)) / splat(temperature)));
    }
    if (const float min_p = requests_.min_p[request_]; min_p > 0) {
      for (int token = 0; token < vocab_; ++token) scores_[token] = scores_[token] < min_p ? 0 : scores_[token];
    }
    return requests_.top_p[request_] < 1 ? race_within_top_p(likeliest) : race(likeliest);
  }

  void keep_top_k() {
    const int top_k = requests_.top_k[request_];
    if (top_k <= 0 || top_k >= vocab_) return;
    const std::span<Candidate> best = find_top_k(scores_, vocab_, top_k, scratch_);
    std::fill_n(scores_, vocab_, kMinusInfinity);
    for (const Candidate& candidate : best) scores_[candidate.index] = candidate.score;
  }

  // Gumbel-max, with the scores now weights: the winner has the largest weight / -log(1 - u).
  // That divisor is at least u, which rules out nearly every token without taking a logarithm.
  int race(int likeliest) const {
    const uint64_t seed = uint64_t{static_cast<uint32_t>(requests_.seed_high[request_])} << 32 |
                          static_cast<uint32_t>(requests_.seed_low[request_]);
    const Noise noise(seed, position_);
    int winner = likeliest;
    double best = scores_[winner] / -std::log1p(-noise.uniform(winner));
    const float hopeless = static_cast<float>(best * Noise::kSmallestUniform / 2);
    for (int first = 0; first < vocab_; first += kRaceTokens) {
      const int end = std::min(vocab_, first + kRaceTokens);
      // These two loops have no branches, so the compiler runs them on vectors.
      int hopeful = 0;
      for (int token = first; token < end; ++token) hopeful += scores_[token] > hopeless;
      if (hopeful == 0) continue;
      if (kHashesVectors) {
        int close = 0;
        for (int token = first; token < end; ++token) close += scores_[token] >= best * noise.uniform(token);
        if (close == 0) continue;
      }
      for (int token = first; token < end; ++token) {
        if (scores_[token] <= hopeless) continue;
        const double uniform = noise.uniform(token);
        if (scores_[token] < best * uniform) continue;
        const double speed = scores_[token] / -std::log1p(-uniform);
        if (speed > best || (speed == best && token < winner)) {
          best = speed;
          winner = token;
        }
      }
    }
    return winner;
  }

  // No sort: a winner outside the nucleus is dropped with all that rank below it, and the rest race again.
  int race_within_top_p(int likeliest) {
    const double nucleus = requests_.top_p[request_] * total_weight();
    for (;;) {
      const int winner = race(likeliest);
      if (winner == likeliest) return winner;
      const float weight = scores_[winner];
      for (int token = 0; token < winner; ++token) scores_[token] = scores_[token] < weight ? 0 : scores_[token];
      for (int token = winner; token < vocab_; ++token) scores_[token] = scores_[token] <= weight ? 0 : scores_[token];
      if (total_weight() < nucleus || scores_[likeliest] == 0) return winner;
    }
  }

  double total_weight() const {
    double totals[kLanes] = {};
    for (int i = 0; i < padded_; i += kLanes) {
      for (int lane = 0; lane < kLanes; ++lane) totals[lane] += scores_[i + lane];
    }
    double total = 0;
    for (double part : totals) total += part;
    return total;
  }

  const SampleArgs& args_;
  const RequestTable& requests_;
  Scratch& scratch_;
  const int row_;
  const int request_;
  const int position_;
  const int vocab_;
  const int padded_;
  const float* const logits_;
  float* const scores_;
  float raw_peak_ = 0;
  float log_total_ = 0;
};

class Sample final : public Kernel {
 public:
  explicit Sample(const SampleArgs& args) : args_(args) {}

  int plan(int) override { return args_.live.read(); }
  void run(int row, Scratch& scratch) const override { args_.token_ids[row] = RowSampler(args_, row, scratch).run(); }

 private:
  const SampleArgs args_;
};

}  // namespace

KernelPtr make_sample(const SampleArgs& args) { return std::make_unique<Sample>(args); }

}  // namespace surefoot::SUREFOOT_ISA
