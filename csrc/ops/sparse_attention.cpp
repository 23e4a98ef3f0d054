#include "ops/sparse_attention.h"

#include <atomic>
#include <cmath>
#include <vector>

#include "ops/common/mqa.h"
#include "ops/common/rope.h"
#include "ops/common/rowwise.h"
#include "ops/common/top_k.h"

namespace surefoot::SUREFOOT_ISA {
namespace {

void rotate_pairs_row(const RotatePairsArgs& args, int row) {
  const float* cosines = args.rope_table.at("the position", args.positions[row]);
  for (int head = 0; head < args.heads.count; ++head) {
    rotate_pairs(args.heads.at(row, head), cosines, args.heads.columns / 2, args.backwards ? -1 : 1);
  }
}

class CacheWindow final : public Kernel {
 public:
  explicit CacheWindow(const CacheWindowArgs& args) : args_(args) {}

  int plan(int) override {
    const int live = args_.live.read();
    int entries = 0;
    while (entries < args_.step.request_rows.size && args_.step.query_starts[entries] < live) ++entries;
    return entries;
  }

  void run(int entry, Scratch&) const override {
    args_.window.save(args_.step.at(entry, args_.window.rings.rows), {0, args_.window.rows.columns});
  }

 private:
  const CacheWindowArgs args_;
};

// A task is a token that ends a group.
class CompressKV final : public Kernel {
 public:
  explicit CompressKV(const CompressKVArgs& args)
      : args_(args), ratio_(args.compressed.ratio), width_(args.compressed.cache.width) {}

  int plan(int) override {
    args_.step.list_tokens(args_.inputs.rings.rows, ends_);
    std::erase_if(ends_, [&](const BatchToken& token) { return (token.position() + 1) % ratio_ != 0; });
    return static_cast<int>(ends_.size());
  }

  void run(int task, Scratch& scratch) const override {
    const BatchToken last = ends_[task];
    const int group = args_.compressed.seen_from(last.position()) - 1, rotated = args_.rope_table.columns;
    float* entry = scratch.take<float>(width_);
    pool(last.sequence, group * ratio_, entry, scratch);
    rms_norm(entry, args_.norm, width_, args_.epsilon, entry);
    rotate_pairs(entry + width_ - rotated, args_.rope_table.at("the position", group * ratio_), rotated / 2);
    with_element_type(args_.compressed.cache.dtype, [&]<class Element>(Element) {
      std::transform(entry, entry + width_, args_.compressed.entry<Element>(last.sequence.row, group),
                     [](float value) { return narrow<Element>(value); });
    });
  }

 private:
  struct Member {
    const float* values;
    const float* bias;
  };

  // Each channel has a softmax of its own over the members.
  void pool(const Sequence& sequence, int start, float* entry, Scratch& scratch) const {
    const int gates = args_.bias.columns, first = gates > width_ ? std::max(0, start - ratio_) : start;
    const int count = start + ratio_ - first;
    Member* members = scratch.take<Member>(count);
    for (int position = first; position < first + count; ++position) {
      const int half = position < start ? 0 : gates - width_;
      members[position - first] = {args_.inputs.at(sequence, position) + half, args_.bias[position % ratio_] + half};
    }
    for (int i = 0; i < width_; i += kLanes) {
      const int lanes = width_ - i;
      const auto gate = [&](int m) {
        return load(members[m].values + gates + i, lanes) + load(members[m].bias + i, lanes);
      };
      Vec peak = gate(0), total = splat(0), sum = splat(0);
      for (int m = 1; m < count; ++m) peak = max(peak, gate(m));
      for (int m = 0; m < count; ++m) {
        const Vec weight = exp(gate(m) - peak);
        total = total + weight;
        sum = fma(weight, load(members[m].values + i, lanes), sum);
      }
      store(entry + i, sum / total, lanes);
    }
  }

  const CompressKVArgs args_;
  const int ratio_;
  const int width_;
  std::vector<BatchToken> ends_;
};

// `index_at(i)` is the entry that becomes the page's key `i`.
template <class IndexAt>
void fill_with_compressed(KeyPage& page, int count, const CompressedKV& compressed, int row, IndexAt index_at) {
  with_element_type(compressed.cache.dtype, [&]<class Element>(Element) {
    page.fill(count, [&](int i) { return compressed.entry<Element>(row, index_at(i)); });
  });
}

// With fewer tokens than threads a token's entries are scored in splits, and the last split to finish takes the top k.
class IndexerTopk final : public Kernel {
 public:
  explicit IndexerTopk(const IndexerTopkArgs& args) : args_(args) {}

  int plan(int threads) override {
    args_.step.list_tokens(args_.compressed.block_table.rows, tokens_);
    const int count = static_cast<int>(tokens_.size());
    splits_ = count < threads ? threads : 1;
    if (splits_ > 1) {
      if (static_cast<int>(shared_.size()) < count) shared_ = std::vector<Shared>(threads);
      for (int i = 0; i < count; ++i) {
        shared_[i].scores.resize(args_.compressed.seen_from(tokens_[i].position()));
        shared_[i].splits_left = splits_;
      }
    }
    return count * splits_;
  }

  void run(int task, Scratch& scratch) const override {
    const int index = task / splits_, split = task % splits_, wanted = args_.topk_indices.columns;
    const BatchToken token = tokens_[index];
    const int seen = args_.compressed.seen_from(token.position());
    int32_t* topk_indices = args_.topk_indices[token.index];
    if (seen <= wanted) {
      for (int i = 0; i < seen && split == 0; ++i) topk_indices[i] = i;
      return;
    }
    float* scores = splits_ > 1 ? shared_[index].scores.data() : scratch.take<float>(seen);
    score(token, share(seen, splits_, split), scores, scratch);
    if (splits_ > 1 && --shared_[index].splits_left > 0) return;
    const std::span<Candidate> best = find_top_k(scores, seen, wanted, scratch);
    for (int i = 0; i < wanted; ++i) topk_indices[i] = best[i].index;
    std::sort(topk_indices, topk_indices + wanted);
  }

 private:
  struct Shared {
    std::vector<float> scores;
    std::atomic<int> splits_left;
  };

  void score(const BatchToken& token, Range entries, float* scores, Scratch& scratch) const {
    const int heads = args_.queries.count, groups = ceil_div(heads, kLanes);
    const float** queries = scratch.take<const float*>(groups);
    for (int group = 0; group < groups; ++group) {
      const Range own = {group * kLanes, std::min(heads, (group + 1) * kLanes)};
      queries[group] = pack_queries({args_.queries}, token.index, own, 1, scratch);
    }
    KeyPage page(args_.queries.columns, scratch);
    for (int first = entries.begin; first < entries.end; first += kPageKeys) {
      const int count = std::min(kPageKeys, entries.end - first);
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
  int splits_ = 1;
  mutable std::vector<Shared> shared_;
};

// A task is one token and up to 16 heads. The pages of its keys depend on its position alone.
class SparseAttention final : public Kernel {
 public:
  explicit SparseAttention(const SparseAttentionArgs& args)
      : args_(args), head_groups_(ceil_div(args.out.count, kLanes)) {}

  int plan(int) override {
    args_.step.list_tokens(args_.window.rings.rows, tokens_);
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
        return args_.topk_indices.data ? checked("the top-k index", args_.topk_indices[token.index][first + i], seen)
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
    return {std::max(0, sequence.position - args_.window_size), sequence.end()};
  }

  const SparseAttentionArgs args_;
  const int head_groups_;
  std::vector<BatchToken> tokens_;
};

}  // namespace

KernelPtr make_rotate_pairs(const RotatePairsArgs& args) {
  return rowwise<rotate_pairs_row>(args, args.heads.count * args.heads.columns);
}

KernelPtr make_cache_window(const CacheWindowArgs& args) { return std::make_unique<CacheWindow>(args); }

KernelPtr make_compress_kv(const CompressKVArgs& args) { return std::make_unique<CompressKV>(args); }

KernelPtr make_indexer_topk(const IndexerTopkArgs& args) { return std::make_unique<IndexerTopk>(args); }

KernelPtr make_sparse_attention(const SparseAttentionArgs& args) { return std::make_unique<SparseAttention>(args); }

}  // namespace surefoot::SUREFOOT_ISA
