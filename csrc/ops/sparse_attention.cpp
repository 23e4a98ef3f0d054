// Chooses among a request's summaries, and attends to them and to its window.
// The pages of a token's keys depend on its position alone.
#include "ops/sparse_attention.h"

#include <atomic>
#include <cmath>
#include <vector>

#include "ops/common/mqa.h"
#include "ops/common/top_k.h"
#include "ops/makers.h"

namespace surefoot::SUREFOOT_ISA {
namespace {

// `index_at(index)` names each of the page's summaries.
template <class SummaryAt>
void fill_with_compressed(KeyPage& page, int count, const CompressedKV& compressed, int row, SummaryAt index_at) {
  with_element_type(compressed.cache.dtype, [&]<class Element>(Element) {
    page.fill(count, [&](int index) { return compressed.entry<Element>(row, index_at(index)); });
  });
}

// With fewer tokens than threads a token's summaries are scored in parts, and the last part to finish does the picking.
class IndexerTopk final : public Kernel {
 public:
  explicit IndexerTopk(const IndexerTopkArgs& args) : args_(args) {}

  int plan(int threads) override {
    list_tokens(args_.step, args_.compressed.block_table.rows, tokens_);
    const int count = static_cast<int>(tokens_.size());
    parts_ = count < threads ? threads : 1;
    if (parts_ > 1) {
      if (static_cast<int>(shared_.size()) < count) shared_ = std::vector<Shared>(threads);
      for (int i = 0; i < count; ++i) {
        shared_[i].scores.resize(args_.compressed.seen_from(tokens_[i].position()));
        shared_[i].parts_left = parts_;
      }
    }
    return count * parts_;
  }

  void run(int task, Scratch& scratch) const override {
    const int index = task / parts_, part = task % parts_, wanted = args_.topk_indices.columns;
    const BatchToken token = tokens_[index];
    const int seen = args_.compressed.seen_from(token.position());
    int32_t* topk_indices = args_.topk_indices[token.index];
    if (seen <= wanted) {
      for (int i = 0; i < seen && part == 0; ++i) topk_indices[i] = i;
      return;
    }
    float* scores = parts_ > 1 ? shared_[index].scores.data() : scratch.take<float>(seen);
    score(token, share(seen, parts_, part), scores, scratch);
    if (parts_ > 1 && --shared_[index].parts_left > 0) return;
    const std::span<Candidate> best = top_k_of(scores, seen, wanted, scratch);
    for (int i = 0; i < wanted; ++i) topk_indices[i] = best[i].token;
    std::sort(topk_indices, topk_indices + wanted);
  }

 private:
  struct Shared {
    std::vector<float> scores;
    std::atomic<int> parts_left;
  };

  void score(const BatchToken& token, Range compressed, float* scores, Scratch& scratch) const {
    const int heads = args_.queries.count, groups = ceil_div(heads, kLanes);
    const float** queries = scratch.take<const float*>(groups);
    for (int group = 0; group < groups; ++group) {
      const Range own = {group * kLanes, std::min(heads, (group + 1) * kLanes)};
      queries[group] = pack_queries({args_.queries}, token.index, own, 1, scratch);
    }
    KeyPage page(args_.queries.columns, scratch);
    for (int first = compressed.begin; first < compressed.end; first += kPageKeys) {
      const int count = std::min(kPageKeys, compressed.end - first);
      fill_with_compressed(page, count, args_.compressed, token.sequence.row, [&](int i) { return first + i; });
      float products[kPageKeys * kLanes];
      Vec sums[kPageKeys] = {};
      for (int group = 0; group < groups; ++group) {
        page.score(queries[group], products);
        const Vec weights = load(args_.weights[token.index] + group * kLanes, heads - group * kLanes);
        for (int i = 0; i < count; ++i) sums[i] = fma(weights, max(splat(0), load(products + i * kLanes)), sums[i]);
      }
      for (int i = 0; i < count; ++i) {
        // NaN has no rank. It wins, so that it reaches the token's result.
        const float sum = sum_lanes(sums[i]);
        scores[first + i] = std::isnan(sum) ? HUGE_VALF : sum;
      }
    }
  }

  const IndexerTopkArgs args_;
  std::vector<BatchToken> tokens_;
  int parts_ = 1;
  mutable std::vector<Shared> shared_;
};

// A task is one token and up to 16 heads.
class SparseAttention final : public Kernel {
 public:
  explicit SparseAttention(const SparseAttentionArgs& args)
      : args_(args), head_groups_(ceil_div(args.out.count, kLanes)) {}

  int plan(int) override {
    list_tokens(args_.step, args_.window.recent.rows, tokens_);
    return static_cast<int>(tokens_.size()) * head_groups_;
  }

  void run(int task, Scratch& scratch) const override {
    const BatchToken token = tokens_[task / head_groups_];
    const Range heads = share(args_.out.count, head_groups_, task % head_groups_);
    const float* queries = pack_queries({args_.queries}, token.index, heads, args_.scale, scratch);
    OnlineSoftmax attention(queries, heads.size(), args_.out.columns, args_.sinks + heads.begin, scratch);
    KeyPage page(args_.out.columns, scratch);

    const Range window = window_of(token);
    for (int first = window.begin; first < window.end; first += kPageKeys) {
      page.fill(std::min(kPageKeys, window.end - first),
                [&](int i) { return args_.window.at(token.sequence, first + i); });
      attention.attend(page);
    }
    const int seen = args_.compressed.seen_from(token.position());
    const int count = args_.topk_indices.data ? std::min(seen, args_.topk_indices.columns) : seen;
    for (int first = 0; first < count; first += kPageKeys) {
      fill_with_compressed(page, std::min(kPageKeys, count - first), args_.compressed, token.sequence.row, [&](int i) {
        return args_.topk_indices.data ? checked("the picked summary", args_.topk_indices[token.index][first + i], seen)
                                       : first + i;
      });
      attention.attend(page);
    }
    attention.write_out(args_.out, token.index, heads.begin);
  }

 private:
  Range window_of(const BatchToken& token) const {
    const Sequence& sequence = token.sequence;
    if (args_.causal) return {std::max(0, token.position() + 1 - args_.window_size), token.position() + 1};
    return {std::max(0, sequence.position - args_.window_size), sequence.position + sequence.tokens.size()};
  }

  const SparseAttentionArgs args_;
  const int head_groups_;
  std::vector<BatchToken> tokens_;
};

}  // namespace

KernelPtr make_indexer_topk(const IndexerTopkArgs& args) { return std::make_unique<IndexerTopk>(args); }

KernelPtr make_sparse_attention(const SparseAttentionArgs& args) { return std::make_unique<SparseAttention>(args); }

}  // namespace surefoot::SUREFOOT_ISA
