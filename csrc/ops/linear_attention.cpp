// Both layers go one token at a time, so chunking cannot change a bit.
#include "ops/linear_attention.h"

#include <cmath>

#include "ops/common/rowwise.h"
#include "simd/elementary.h"

namespace surefoot::SUREFOOT_ISA {
namespace {

void mark_state(const MarkStateArgs& args) {
  for (int entry = 0; entry < args.step.request_rows.size; ++entry) {
    const Sequence sequence = args.step.at(entry, args.num_tokens.size);
    if (sequence.tokens.size() == 0) continue;
    const int row = sequence.row, held = args.marks.held[row] = args.marks.settled[row];
    args.marks.settled[row] = std::max(held, std::min(sequence.end(), args.num_tokens[row] - args.lag));
  }
}

// A task is a strip of one request's channels.
class CausalConv1d final : public Kernel {
 public:
  explicit CausalConv1d(const CausalConv1dArgs& args) : args_(args), strips_(ceil_div(args.out.columns, kStrip)) {}

  int plan(int) override { return args_.step.live_entries() * strips_; }

  void run(int task, Scratch& scratch) const override {
    const Sequence sequence = args_.step.at(task / strips_, args_.inputs.rings.rows);
    const int first = task % strips_ * kStrip, count = std::min(kStrip, args_.out.columns - first);
    const int kernel_size = args_.weight.rows;
    const float** window = scratch.take<const float*>(kernel_size);
    for (int position = sequence.position; position < sequence.end(); ++position) {
      const int start = position + 1 - kernel_size, skipped = std::max(0, -start);
      for (int k = skipped; k < kernel_size; ++k) window[k] = args_.inputs.at(sequence, start + k) + first;
      float* out = args_.out[sequence.tokens.begin + position - sequence.position] + first;
      for (int i = 0; i < count; i += kLanes) {
        Vec sum = splat(0);
        for (int k = skipped; k < kernel_size; ++k) {
          sum = fma(load(args_.weight[k] + first + i, count - i), load(window[k] + i, count - i), sum);
        }
        store(out + i, args_.silu ? silu(sum) : sum, count - i);
      }
    }
    args_.inputs.save(sequence, {first, first + count});
  }

 private:
  static constexpr int kStrip = 1024;

  const CausalConv1dArgs args_;
  const int strips_;
};

// One head of one request.
class HeadRecurrence {
 public:
  HeadRecurrence(const GatedDeltaRuleArgs& args, Sequence sequence, int head, Scratch& scratch)
      : args_(args),
        sequence_(sequence),
        head_(head),
        key_dim_(args.key_dim),
        value_dim_(args.value_dim()),
        settled_(args.marks.settled[sequence.row]),
        stored_(args.state.at(sequence.row, head)),
        current_(stored_),
        tentative_(scratch.take<float>(key_dim_ * value_dim_)),
        query_(scratch.take<float>(key_dim_)),
        fresh_(scratch.take<float>(args.update_size())) {}

  void run() {
    const int held = args_.marks.held[sequence_.row], end = sequence_.end();
    checked("the count of updates to replay", sequence_.position - held, args_.ring() + 1);
    checked("the count of unsettled updates", end - settled_, args_.ring() + 1);
    checked("the held position", held, end);
    if (held == 0) std::fill_n(stored_, key_dim_ * value_dim_, 0.0f);
    // Accepted drafts of earlier steps. Their outputs are not needed again.
    for (int position = held; position < sequence_.position; ++position) {
      apply(position, kept(position), kept(position), nullptr);
    }
    for (int position = sequence_.position; position < end; ++position) {
      const int token = sequence_.tokens.begin + position - sequence_.position;
      float* update = position < settled_ ? fresh_ : kept(position);
      read_token(token, update);
      apply(position, update, query_, args_.out[token] + head_ * value_dim_);
    }
  }

 private:
  // A decode step finds the matrix in no cache. Whole rows, where the registers allow it, read it in order.
  static constexpr int kStripVecs = kTileVecs >= 16 ? 8 : 2;
  static constexpr int kPrefetchRows = 32;

  float* kept(int position) const {
    return stored_ + key_dim_ * value_dim_ + position % args_.ring() * args_.update_size();
  }

  void normalize(const float* from, float scale, float* to) const {
    const Vec factor = splat(scale / std::sqrt(dot(from, from, key_dim_) + 1e-6f));
    for (int i = 0; i < key_dim_; i += kLanes) store(to + i, load(from + i, key_dim_ - i) * factor, key_dim_ - i);
  }

  SUREFOOT_INLINE Vec log_decay(const Vec& logits) const {
    const float rate = args_.decay_rates[head_];
    return args_.decay_bound ? splat(*args_.decay_bound) * sigmoid(splat(rate) * logits)
                             : splat(-rate) * softplus(logits);
  }

  void read_token(int token, float* update) const {
    const int keys = args_.key_heads() * key_dim_, decays = args_.decays();
    const float* query = args_.qkv[token] + head_ / (args_.heads() / args_.key_heads()) * key_dim_;
    normalize(query, 1 / std::sqrt(static_cast<float>(key_dim_)), query_);
    normalize(query + keys, 1, update);
    float* rest = std::copy_n(args_.qkv[token] + 2 * keys + head_ * value_dim_, value_dim_, update + key_dim_);
    const float *logits = args_.decay_logits[token] + head_ * decays, *biases = args_.decay_bias + head_ * decays;
    for (int i = 0; i < decays; i += kLanes) {
      store(rest + i, exp(log_decay(load(logits + i, decays - i) + load(biases + i, decays - i))), decays - i);
    }
    rest[decays] = 1 / (1 + exp(-args_.beta_logits[token][head_]));
  }

  // The stored matrix takes only settled tokens. The rest go into a copy, which is thrown away.
  void apply(int position, const float* update, const float* query, float* out) {
    float* next = position < settled_ ? stored_ : tentative_;
    apply_from<kStripVecs>(0, update, query, next, out);
    current_ = next;
  }

  // In ever narrower strips.
  template <int Vecs>
  SUREFOOT_INLINE void apply_from(int column, const float* update, const float* query, float* next, float* out) const {
    if constexpr (Vecs == 1) {
      for (; column < value_dim_; column += kLanes)
        apply_to_strip<1>(column, value_dim_ - column, update, query, next, out);
    } else {
      for (; column + Vecs * kLanes <= value_dim_; column += Vecs * kLanes)
        apply_to_strip<Vecs>(column, kLanes, update, query, next, out);
      apply_from<Vecs / 2>(column, update, query, next, out);
    }
  }

  // Columns are independent, and a strip of them stays in the cache between the two passes.
  template <int Vecs>
  SUREFOOT_INLINE void apply_to_strip(int column, int lanes, const float* update, const float* query, float* next,
                                      float* out) const {
    const float *key = update, *value = key + key_dim_, *decays = value + value_dim_;
    const ptrdiff_t decay_step = args_.decays() > 1, width = value_dim_;
    const float* current = current_ + column;
    Vec deltas[Vecs], sums[Vecs];
    for (int v = 0; v < Vecs; ++v) deltas[v] = sums[v] = splat(0);
    for (ptrdiff_t i = 0; i < key_dim_; ++i) {
      const Vec factor = splat(key[i] * decays[i * decay_step]);
      const float* later = current + std::min<ptrdiff_t>(i + kPrefetchRows, key_dim_ - 1) * width;
      SUREFOOT_UNROLL
      for (int v = 0; v < Vecs; ++v) {
        __builtin_prefetch(later + v * kLanes, 0, 2);
        deltas[v] = fma(factor, load(current + i * width + v * kLanes, lanes), deltas[v]);
      }
    }
    const Vec beta = splat(decays[args_.decays()]);
    for (int v = 0; v < Vecs; ++v) deltas[v] = (load(value + column + v * kLanes, lanes) - deltas[v]) * beta;
    for (ptrdiff_t i = 0; i < key_dim_; ++i) {
      const Vec decay = splat(decays[i * decay_step]), own_key = splat(key[i]), own_query = splat(query[i]);
      SUREFOOT_UNROLL
      for (int v = 0; v < Vecs; ++v) {
        const Vec cell = fma(own_key, deltas[v], decay * load(current + i * width + v * kLanes, lanes));
        store(next + column + i * width + v * kLanes, cell, lanes);
        sums[v] = fma(own_query, cell, sums[v]);
      }
    }
    for (int v = 0; v < Vecs && out; ++v) store(out + column + v * kLanes, sums[v], lanes);
  }

  const GatedDeltaRuleArgs& args_;
  const Sequence sequence_;
  const int head_;
  const int key_dim_;
  const int value_dim_;
  const int settled_;
  float* const stored_;
  const float* current_;
  float* const tentative_;
  float* const query_;
  float* const fresh_;
};

class GatedDeltaRule final : public Kernel {
 public:
  explicit GatedDeltaRule(const GatedDeltaRuleArgs& args) : args_(args) {}

  int plan(int) override { return args_.step.live_entries() * args_.heads(); }

  void run(int task, Scratch& scratch) const override {
    const Sequence sequence = args_.step.at(task / args_.heads(), args_.marks.held.size);
    if (sequence.tokens.size() > 0) HeadRecurrence(args_, sequence, task % args_.heads(), scratch).run();
  }

 private:
  const GatedDeltaRuleArgs args_;
};

}  // namespace

KernelPtr make_mark_state(const MarkStateArgs& args) { return single_task<mark_state>(args); }

KernelPtr make_causal_conv1d(const CausalConv1dArgs& args) { return std::make_unique<CausalConv1d>(args); }

KernelPtr make_gated_delta_rule(const GatedDeltaRuleArgs& args) { return std::make_unique<GatedDeltaRule>(args); }

}  // namespace surefoot::SUREFOOT_ISA
