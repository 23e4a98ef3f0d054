// A row is sampled from its logits, its request's options and its position alone.
//
// The row is cut into blocks of a fixed size. Two passes, which threads may share, leave a few statistics for each
// block, and all else reads those and then only the blocks that can matter. Sums go block by block, so threads change
// no bit.
#include "ops/sampler.h"

#include <cmath>
#include <span>
#include <vector>

#include "ops/common/top_k.h"
#include "runtime/kernel.h"
#include "simd/elementary.h"

namespace surefoot::SUREFOOT_ISA {
namespace {

constexpr int kBlock = 256;

// Counter-based: SplitMix64, keyed by seed and position and counted by token id.
class Noise {
 public:
  Noise(uint64_t seed, int position) : key_(draw(draw(seed, 0), position)) {}

  // In (0, 1), and finest near 0, where a draw lets an unlikely token win.
  double uniform(int token) const { return (static_cast<double>(draw(key_, token) >> 32) + 0.5) * 0x1p-32; }
  static constexpr float kSmallestUniform = 0x1p-33f;

  // For a block of tokens: their uniforms without the last bit, which takes less hashing and fits vectors.
  void rough_uniforms(int first, float* out) const {
    using Words = uint64_t __attribute__((vector_size(sizeof(Register))));
    using Halves = int32_t __attribute__((vector_size(sizeof(Register))));
    Words even;
    for (int i = 0; i < kRegisterLanes / 2; ++i) even[i] = state(key_, first + 2 * i);
    for (int i = 0; i < kBlock; i += kRegisterLanes, even += kRegisterLanes * kStep) {
      const Halves tops = (Halves)(mix(even) >> 33 | mix(even + kStep) >> 33 << 32);
      *reinterpret_cast<UnalignedRegister*>(out + i) =
          __builtin_convertvector(tops, Register) * 0x1p-31f + kSmallestUniform;
    }
  }

 private:
  static constexpr uint64_t kStep = 0x9e3779b97f4a7c15u;

  static uint64_t state(uint64_t key, int counter) { return key + (static_cast<uint64_t>(counter) + 1) * kStep; }

  template <class Words>
  static SUREFOOT_INLINE Words mix(Words z) {
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9u;
    return (z ^ z >> 27) * 0x94d049bb133111ebu;
  }

  static uint64_t draw(uint64_t key, int counter) {
    const uint64_t z = mix(state(key, counter));
    return z ^ z >> 31;
  }

  uint64_t key_;
};

// A value for each token, with the largest of each block.
struct BlockedRow {
  const float* values;
  const float* last_block;  // Padded with minus infinity.
  float* peaks;
  int blocks;

  const float* block(int index) const { return index + 1 == blocks ? last_block : values + index * kBlock; }

  // Ties go to the lowest id, here and below.
  Candidate best() const {
    const int index = static_cast<int>(std::max_element(peaks, peaks + blocks) - peaks);
    const float* own = block(index);
    return {peaks[index], index * kBlock + static_cast<int>(std::max_element(own, own + kBlock) - own)};
  }

  // In no order. They all lie in the `count` best blocks.
  std::span<Candidate> top_k(int count, Scratch& scratch) const {
    const std::span<Candidate> chosen = find_top_k(peaks, blocks, std::min(count, blocks), scratch);
    std::ranges::sort(chosen, {}, &Candidate::index);
    const int size = static_cast<int>(chosen.size()) * kBlock;
    float* joined = scratch.take<float>(size);
    for (size_t i = 0; i < chosen.size(); ++i) std::copy_n(block(chosen[i].index), kBlock, joined + i * kBlock);
    const std::span<Candidate> best = find_top_k(joined, size, count, scratch);
    for (Candidate& each : best) each.index = chosen[each.index / kBlock].index * kBlock + each.index % kBlock;
    return best;
  }

  // The sum of `term(value)` over the tokens that rank ahead of this one.
  template <class Term>
  double sum_ahead(int token, Term term) const {
    const float own = values[token];
    double total = 0;
    for (int index = 0; index < blocks; ++index) {
      if (peaks[index] < own) continue;
      const float* first = block(index);
      if (index == token / kBlock) {
        for (int i = 0; i < kBlock; ++i)
          total += Candidate{first[i], i} < Candidate{own, token % kBlock} ? term(first[i]) : 0;
        continue;
      }
      const auto counted = [&, wins_ties = index < token / kBlock](Register x) {
        return (wins_ties ? x >= own : x > own) ? term(x) : broadcast(0);
      };
      Vec sums = splat(0);
      for (int i = 0; i < kBlock; i += kLanes) sums = sums + map(counted, load(first + i));
      total += sum_lanes(sums);
    }
    return total;
  }
};

// Its steps are `scan`, `choose`, `weigh` and `finish`. Threads may share the blocks of the first and of the third.
class RowSampler {
 public:
  // `memory` has to last through the steps.
  RowSampler(const SampleArgs& args, int row, Scratch& memory)
      : args_(args),
        requests_(args.requests),
        row_(row),
        request_(requests_.row(args.logit_requests[row])),
        position_(checked("the sampled position", args.logit_positions[row], requests_.tokens.columns + 1)),
        vocab_(args.logits.columns),
        blocks_(ceil_div(vocab_, kBlock)),
        given_(position_ < requests_.prompt_len[request_]),
        reports_(args.logprobs.columns > 0 && requests_.num_logprobs[request_] >= 0),
        flags_(reports_ && !given_ ? requests_.logprob_flags[request_] : 0),
        edits_(!given_ && has_edits()),
        mask_(edits_ && requests_.masked[request_] ? find_mask() : nullptr),
        noise_(uint64_t{static_cast<uint32_t>(requests_.seed_high[request_])} << 32 |
                   static_cast<uint32_t>(requests_.seed_low[request_]),
               position_),
        work_(memory.take<float>(blocks_ * kBlock)),
        stats_(memory.take<BlockStats>(blocks_)) {
    const int last = (blocks_ - 1) * kBlock;
    float* last_block = memory.take<float>(kBlock);
    std::fill(std::copy(args.logits[row] + last, args.logits[row] + vocab_, last_block), last_block + kBlock,
              kMinusInfinity);
    logits_ = {args.logits[row], last_block, memory.take<float>(blocks_), blocks_};
    worked_ = {work_, work_ + last, memory.take<float>(blocks_), blocks_};
    scores_ = edits_ ? worked_ : logits_;
    if (flags_ & kProcessedLogprobs) {
      kept_ = memory.take<float>(blocks_ * kBlock);
      processed_ = {kept_, kept_ + last, memory.take<float>(blocks_), blocks_};
    }
  }

  void scan(Range blocks) const {
    for (int block = blocks.begin; block < blocks.end; ++block) {
      const float* logits = logits_.block(block);
      const int count = std::min(kBlock, vocab_ - block * kBlock);
      stats_[block] = {.finite = count == kBlock ? all_finite(logits, kBlock) : all_finite(logits, count)};
      logits_.peaks[block] = max_of(logits, kBlock);
      if (!edits_) continue;
      float* scores = work_ + block * kBlock;
      std::copy_n(logits, kBlock, scores);
      if (mask_) apply_mask(mask_ + block * kBlock / 32, count, scores);
      worked_.peaks[block] = mask_ ? max_of(scores, kBlock) : logits_.peaks[block];
    }
  }

  // The token is kNoToken if a logit is not finite, or no token is allowed.
  void choose(Scratch& scratch) {
    args_.token_ids[row_] = token_ = pick(scratch);
    if (token_ == kNoToken) reports_ = false;
    if (reports_) raw_peak_ = logits_.best().score;
    if (reports_ && kept_) keep_scores();
  }

  bool done() const { return !reports_ && !draws_; }

  void weigh(Range blocks) const {
    const bool same_sums = draws_ && scores_.values == logits_.values && requests_.temperature[request_] == 1 &&
                           !(requests_.min_p[request_] > 0);
    for (int block = blocks.begin; block < blocks.end; ++block) {
      if (draws_) weigh_block(block);
      if (reports_ && !kept_)
        stats_[block].raw_total = same_sums ? stats_[block].total : exp_total(logits_.block(block), raw_peak_);
    }
  }

  void finish(Scratch& scratch) {
    if (draws_) args_.token_ids[row_] = token_ = draw();
    if (reports_) report(scratch);
  }

 private:
  struct BlockStats {
    bool finite;
    bool edited = false;
    float total = 0;      // Of the weights.
    float top_speed = 0;  // No token is faster, but for rounding.
    float raw_total = 0;  // Its part of the logprobs' denominator.
  };

  int valid(int token) const { return checked("the token id", token, vocab_); }

  static SUREFOOT_INLINE bool all_finite(const float* values, int count) {
    Vec poison = splat(0);  // A number less itself is zero only if it is finite.
    for (int i = 0; i < count; i += kLanes)
      poison = poison + (load(values + i, count - i) - load(values + i, count - i));
    return sum_lanes(poison) == 0;
  }

  bool has_penalties() const {
    return requests_.repetition_penalty[request_] != 1 || requests_.frequency_penalty[request_] != 0 ||
           requests_.presence_penalty[request_] != 0;
  }

  bool has_edits() const {
    return requests_.masked[request_] || requests_.num_biases[request_] || requests_.bad_words_len[request_] ||
           position_ < requests_.min_len[request_] || has_penalties();
  }

  const int32_t* find_mask() const {
    const int words = ceil_div(vocab_, 32);
    const int draft = checked("the mask", position_ - requests_.num_tokens[request_], requests_.masks.columns / words);
    return requests_.masks[request_] + draft * words;
  }

  static void apply_mask(const int32_t* mask, int count, float* scores) {
    RegisterBits lanes;
    for (int i = 0; i < kRegisterLanes; ++i) lanes[i] = 1u << i;
    for (int i = 0; i < count; i += kRegisterLanes) {
      UnalignedRegister& own = *reinterpret_cast<UnalignedRegister*>(scores + i);
      const RegisterBits allowed = lanes & static_cast<uint32_t>(mask[i / 32]) >> i % 32;
      own = allowed != 0 ? Register(own) : broadcast(kMinusInfinity);
    }
  }

  // If the row goes on to a draw, this is only the likeliest token.
  int pick(Scratch& scratch) {
    if (!std::all_of(stats_, stats_ + blocks_, [](const BlockStats& block) { return block.finite; })) return kNoToken;
    if (given_) return valid(requests_.token(request_, position_));
    if (edits_) apply_edits(scratch);
    const Candidate likeliest = scores_.best();
    if (!std::isfinite(likeliest.score)) return kNoToken;
    draws_ = requests_.temperature[request_] > 0;
    if (!draws_) return likeliest.index;
    peak_ = likeliest.score;
    least_speed_ = speed(1, noise_.uniform(likeliest.index));
    keep_top_k(scratch);
    return likeliest.index;
  }

  float& edit(int token) {
    stats_[token / kBlock].edited = true;
    return work_[token];
  }

  void apply_edits(Scratch& scratch) {
    const int biases = checked("the number of biases", requests_.num_biases[request_], requests_.bias_ids.columns + 1);
    for (int i = 0; i < biases; ++i) edit(valid(requests_.bias_ids[request_][i])) += requests_.bias_values[request_][i];
    const int stops = position_ < requests_.min_len[request_] ? requests_.stop_count(request_) : 0;
    for (int i = 0; i < stops; ++i) edit(valid(requests_.stop_ids[request_][i])) = kMinusInfinity;
    ban_bad_words();
    if (has_penalties()) apply_penalties(scratch);
    for (int block = 0; block < blocks_; ++block) {
      if (stats_[block].edited) worked_.peaks[block] = max_of(worked_.block(block), kBlock);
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
      if (matches) edit(last) = kMinusInfinity;
    }
  }

  // The history holds the drafts too, so a verify row counts those before it and no others.
  void apply_penalties(Scratch& scratch) {
    const float repetition = requests_.repetition_penalty[request_];
    const float frequency = requests_.frequency_penalty[request_];
    const float presence = requests_.presence_penalty[request_];
    constexpr int kDone = -1;
    const std::span<const int32_t> history(requests_.tokens[request_], position_);
    int* generated = scratch.take<int>(vocab_);
    for (int token : history) generated[valid(token)] = 0;
    for (int i = std::max(0, requests_.prompt_len[request_]); i < position_; ++i) ++generated[history[i]];
    for (int token : history) {
      if (generated[token] == kDone) continue;
      float& score = edit(token);
      score = score > 0 ? score / repetition : score * repetition;
      if (generated[token] > 0) score = score - frequency * static_cast<float>(generated[token]) - presence;
      generated[token] = kDone;
    }
  }

  // A block whose peak is minus infinity is never read again.
  void keep_top_k(Scratch& scratch) {
    const int top_k = requests_.top_k[request_];
    if (top_k <= 0 || top_k >= vocab_) return;
    const std::span<Candidate> best = scores_.top_k(top_k, scratch);
    scores_ = worked_;
    std::fill_n(worked_.peaks, blocks_, kMinusInfinity);
    for (const auto [score, token] : best) {
      float& peak = worked_.peaks[token / kBlock];
      if (peak == kMinusInfinity) std::fill_n(work_ + token / kBlock * kBlock, kBlock, kMinusInfinity);
      work_[token] = score;
      peak = std::max(peak, score);
    }
  }

  // From here on `worked_` holds weights, of which the likeliest token's is 1.
  void weigh_block(int block) const {
    const bool is_out = scores_.peaks[block] == kMinusInfinity;
    worked_.peaks[block] = 0;
    if (is_out) return;
    const float* scores = scores_.block(block);
    float* weights = work_ + block * kBlock;
    const Vec peak = splat(peak_), temperature = splat(requests_.temperature[request_]);
    const Register min_p = broadcast(requests_.min_p[request_]);
    Vec totals = splat(0), peaks = splat(0);
    for (int i = 0; i < kBlock; i += kLanes) {
      const Vec weight =
          map([&](Register x) { return x >= min_p ? x : broadcast(0); }, exp((load(scores + i) - peak) / temperature));
      store(weights + i, weight);
      totals = totals + weight;
      peaks = max(peaks, weight);
    }
    stats_[block].total = sum_lanes(totals);
    worked_.peaks[block] = max_lanes(peaks);
    if (worked_.peaks[block] < least_speed_ * Noise::kSmallestUniform / 2) return;
    float uniforms[kBlock];
    noise_.rough_uniforms(block * kBlock, uniforms);
    Vec speeds = splat(0);
    for (int i = 0; i < kBlock; i += kLanes) speeds = max(speeds, load(weights + i) / load(uniforms + i));
    stats_[block].top_speed = max_lanes(speeds);
  }

  // Gumbel-max with weights for scores: the fastest token wins. The divisor is at least `uniform`, which rules out
  // nearly every token without a logarithm.
  static double speed(float weight, double uniform) { return weight / -log1p(-uniform); }

  // No sort: a winner outside the nucleus is dropped with all that rank behind it, and the rest race again.
  int draw() const {
    const float top_p = requests_.top_p[request_];
    const double nucleus = top_p * sum_of(&BlockStats::total);
    for (int winner = race({0, 0});; winner = race({work_[winner], winner})) {
      if (winner == token_ || !(top_p < 1)) return winner;
      if (worked_.sum_ahead(winner, [](auto weight) { return weight; }) < nucleus) return winner;
    }
  }

  // Among the likeliest token and those that rank ahead of `floor`.
  int race(Candidate floor) const {
    int winner = token_;
    double best = least_speed_;
    const auto race_block = [&](int block) {
      if (stats_[block].top_speed < best * (1 - 0x1p-20) || worked_.peaks[block] < floor.score) return;
      for (int token = block * kBlock; token < (block + 1) * kBlock; ++token) {
        const float weight = work_[token];
        const double uniform = noise_.uniform(token);
        if (weight < best * uniform || !(Candidate{weight, token} < floor)) continue;
        if (const double own = speed(weight, uniform); own > best || (own == best && token < winner)) {
          best = own;
          winner = token;
        }
      }
    };
    const int first =
        static_cast<int>(std::ranges::max_element(stats_, stats_ + blocks_, {}, &BlockStats::top_speed) - stats_);
    race_block(first);
    for (int block = 0; block < blocks_; ++block) {
      if (block != first) race_block(block);
    }
    return winner;
  }

  double sum_of(float BlockStats::* field) const {
    double total = 0;
    for (int block = 0; block < blocks_; ++block) total += stats_[block].*field;
    return total;
  }

  static float exp_total(const float* block, float peak) {
    Vec totals = splat(0);
    for (int i = 0; i < kBlock; i += kLanes) totals = totals + exp(load(block + i) - splat(peak));
    return sum_lanes(totals);
  }

  // Before the weights take their place. Logprobs do not depend on a shift, and with one no quotient overflows.
  void keep_scores() const {
    const float shift = draws_ && !(flags_ & kLogitsAsLogprobs) ? peak_ : 0;
    const float temperature = draws_ ? requests_.temperature[request_] : 1;
    for (int block = 0; block < blocks_; ++block) {
      const float* scores = scores_.block(block);
      const bool is_out = scores_.peaks[block] == kMinusInfinity;
      for (int i = 0; i < kBlock; ++i)
        kept_[block * kBlock + i] = is_out ? kMinusInfinity : (scores[i] - shift) / temperature;
    }
  }

  // By the test that `draw` puts to its winner.
  Candidate last_in_nucleus(Scratch& scratch) const {
    for (int block = 0; block < blocks_; ++block) {
      if (worked_.peaks[block] == 0) std::fill_n(work_ + block * kBlock, kBlock, 0);
    }
    const double nucleus = requests_.top_p[request_] * sum_of(&BlockStats::total);
    const auto is_inside = [&](const Candidate& each) {
      return worked_.sum_ahead(each.index, [](auto weight) { return weight; }) < nucleus;
    };
    for (int count = std::min(64, vocab_);; count = std::min(8 * count, vocab_)) {
      const std::span<Candidate> best = worked_.top_k(count, scratch);
      std::sort(best.begin(), best.end());
      if (count == vocab_ || !is_inside(best.back()))
        return *(std::partition_point(best.begin() + 1, best.end(), is_inside) - 1);
    }
  }

  // Takes out what min-p and top-p have kept from the draw.
  void filter_kept(Scratch& scratch) const {
    const bool has_top_p = draws_ && requests_.top_p[request_] < 1;
    const bool filters = has_top_p || (draws_ && requests_.min_p[request_] > 0);
    const Candidate last = has_top_p ? last_in_nucleus(scratch) : Candidate{0, 0};
    for (int block = 0; block < blocks_; ++block) {
      for (int token = block * kBlock; filters && token < (block + 1) * kBlock; ++token) {
        const bool is_out = worked_.peaks[block] == 0 || work_[token] == 0 || last < Candidate{work_[token], token};
        if (is_out && token != token_) kept_[token] = kMinusInfinity;
      }
      processed_.peaks[block] = max_of(processed_.block(block), kBlock);
    }
  }

  void report(Scratch& scratch) const {
    if (kept_) filter_kept(scratch);
    const BlockedRow& row = kept_ ? processed_ : logits_;
    float peak = 0, log_total = 0;
    if (!(flags_ & kLogitsAsLogprobs)) {
      peak = row.best().score;
      double total = 0;
      for (int block = 0; block < blocks_; ++block)
        total += kept_ ? exp_total(row.block(block), peak) : stats_[block].raw_total;
      log_total = static_cast<float>(log(total));
    }
    const int count = checked("the number of logprobs", requests_.num_logprobs[request_],
                              std::min(args_.logprobs.columns, vocab_ + 1));
    const auto write = [&](int column, int id, float logit) {
      args_.logprob_ids[row_][column] = id;
      args_.logprobs[row_][column] = logit - peak - log_total;
    };
    const auto write_with_rank = [&](int column, int token) {
      const double ahead = row.sum_ahead(token, [](auto logit) { return decltype(logit){} + 1; });
      write(column, 1 + static_cast<int>(ahead), row.values[token]);
    };
    write_with_rank(0, token_);
    if (flags_ & kListedLogprobs) {
      checked("the number of listed logprobs", count, requests_.logprob_token_ids.columns + 1);
      for (int i = 0; i < count; ++i) write_with_rank(i + 1, valid(requests_.logprob_token_ids[request_][i]));
      return;
    }
    const std::span<Candidate> best = row.top_k(count, scratch);
    std::sort(best.begin(), best.end());
    for (int i = 0; i < count; ++i) write(i + 1, best[i].index, best[i].score);
  }

  const SampleArgs& args_;
  const RequestTable& requests_;
  const int row_;
  const int request_;
  const int position_;
  const int vocab_;
  const int blocks_;
  const bool given_;  // Inside the prompt, where the token is only scored.
  bool reports_;
  const int flags_;
  const bool edits_;
  const int32_t* const mask_;
  const Noise noise_;
  float* const work_;
  BlockStats* const stats_;
  BlockedRow logits_;
  BlockedRow worked_;      // Over `work_`.
  BlockedRow scores_;      // One of those two: logits that nothing edits are not copied.
  float* kept_ = nullptr;  // Only for processed logprobs.
  BlockedRow processed_;   // Over `kept_`.
  int token_ = kNoToken;
  bool draws_ = false;
  float peak_ = 0;
  float raw_peak_ = 0;
  double least_speed_ = 0;  // The likeliest token's, which no filter drops.
};

// With enough rows a task is a whole row. With few, each step is a phase, and a row's blocks are cut into parts.
class Sample final : public Kernel {
 public:
  explicit Sample(const SampleArgs& args) : args_(args), blocks_(ceil_div(args.logits.columns, kBlock)) {}

  int plan(int threads) override {
    const int rows = args_.live.read();
    parts_ = std::min(threads / std::max(rows, 1), blocks_ / kFewestPartBlocks);
    phase_ = rows > 0 && parts_ > 1 ? kScan : kWhole;
    if (phase_ == kWhole) return rows;
    static thread_local Scratch memory;  // One for all the graphs of a stream.
    memory.release();
    shared_.clear();
    for (int row = 0; row < rows; ++row) shared_.emplace_back(args_, row, memory);
    return rows * parts_;
  }

  int plan_next(int) override {
    if (phase_ == kWhole || phase_ == kFinish) return 0;
    if (phase_ == kChoose && std::ranges::all_of(shared_, &RowSampler::done)) return 0;
    phase_ = static_cast<Phase>(phase_ + 1);
    return static_cast<int>(shared_.size()) * (phase_ == kWeigh ? parts_ : 1);
  }

  void run(int task, Scratch& scratch) const override {
    switch (phase_) {
      case kScan:
        return shared_[task / parts_].scan(share(blocks_, parts_, task % parts_));
      case kChoose:
        return shared_[task].choose(scratch);
      case kWeigh:
        return shared_[task / parts_].weigh(share(blocks_, parts_, task % parts_));
      case kFinish:
        return shared_[task].finish(scratch);
      case kWhole:
        RowSampler row(args_, task, scratch);
        row.scan({0, blocks_});
        row.choose(scratch);
        row.weigh({0, blocks_});
        row.finish(scratch);
    }
  }

 private:
  enum Phase { kScan, kChoose, kWeigh, kFinish, kWhole };
  static constexpr int kFewestPartBlocks = 16;

  const SampleArgs args_;
  const int blocks_;
  int parts_ = 0;
  Phase phase_ = kWhole;
  mutable std::vector<RowSampler> shared_;
};

}  // namespace

KernelPtr make_sample(const SampleArgs& args) { return std::make_unique<Sample>(args); }

}  // namespace surefoot::SUREFOOT_ISA
