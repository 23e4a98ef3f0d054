// Attention in which all heads share one cached entry for each token, whose first part is also the value.
//
// The lanes of a score are heads, so the cache needs only the one layout. A task is one token and up to 16 heads. It
// takes the keys 16 at a time by absolute position, with a running softmax.
#include <limits>
#include <vector>

#include "kernels/latent_args.h"
#include "kernels/makers.h"
#include "kernels/tile.h"

namespace surefoot::SUREFOOT_ISA {
namespace {

class TokenAttention {
 public:
  TokenAttention(const LatentAttentionArgs& args, int token, Range heads, Scratch& scratch)
      : args_(args),
        token_(token),
        heads_(heads),
        stride_(args.cache.stride()),
        sum_width_(round_up(args.out.columns, kLanes)),
        queries_(scratch.take<float>(stride_ * kLanes)),
        page_(scratch.take<float>(stride_ * kPageKeys)),
        sums_(scratch.take<float>(sum_width_ * kLanes)) {}

  template <class Element>
  void run(const int32_t* blocks, int keys) {
    stage_queries();
    std::fill_n(sums_, sum_width_ * heads_.size(), 0.0f);
    const LatentCache& cache = args_.cache;
    const auto page_at = [&](int key) {
      return cache.entry<Element>(blocks[key / cache.block_size], key % cache.block_size);
    };
    for (int first = 0; first < keys; first += kPageKeys) {
      const int count = std::min(kPageKeys, keys - first);
      const Element* entries = page_at(first);
      next_page_ = reinterpret_cast<const char*>(first + kPageKeys < keys ? page_at(first + kPageKeys) : entries);
      for (int i = 0; i < count * stride_; i += kLanes) store(page_ + i, load(entries + i));
      std::fill(page_ + count * stride_, page_ + round_up(count, kKeyRows) * stride_, 0.0f);
      for (int key = 0; key < count; key += kKeyRows) score_keys(key, sizeof(Element));
      weigh_scores(count);
      add_values(count);
    }
    write_out();
  }

 private:
  static constexpr int kPageKeys = 16;
  static constexpr int kKeyRows = kTileVecs >= 8 ? 8 : 4;

  // As [width][16 heads].
  void stage_queries() const {
    std::fill_n(queries_, stride_ * kLanes, 0.0f);
    for (int lane = 0; lane < heads_.size(); ++lane) {
      float* to = queries_ + lane;
      for (const Slices<float>& part : {args_.folded, args_.rotated}) {
        const float* query = part.at(token_, heads_.begin + lane);
        for (int i = 0; i < part.columns; ++i, to += kLanes) *to = query[i] * args_.scale;
      }
    }
  }

  [[gnu::noinline]] void score_keys(int first, int element_bytes) {
    Tile<kKeyRows, 1> tile(nullptr, 0);
    const float* keys = page_ + first * stride_;
    const char* upcoming = next_page_ + first * stride_ * element_bytes;
    for (ptrdiff_t i = 0; i < args_.cache.width; ++i) {
      __builtin_prefetch(upcoming + i * kKeyRows * element_bytes);
      tile.add(keys + i, stride_, [&](int) { return load(queries_ + i * kLanes); });
    }
    tile.save(scores_ + first * kLanes, kLanes);
  }

  // Turns the scores into weights against each head's running peak, and rescales what has been summed so far.
  void weigh_scores(int count) {
    Vec peaks = peaks_;
    for (int key = 0; key < count; ++key) peaks = max(peaks, load(scores_ + key * kLanes));
    float decays[kLanes];
    store(decays, exp(peaks_ - peaks));
    peaks_ = peaks;
    totals_ = totals_ * load(decays);
    for (int key = 0; key < count; ++key) {
      const Vec weights = exp(load(scores_ + key * kLanes) - peaks);
      store(scores_ + key * kLanes, weights);
      totals_ = totals_ + weights;
    }
    for (int lane = 0; lane < heads_.size(); ++lane) {
      if (decays[lane] == 1) continue;
      float* sums = sums_ + lane * sum_width_;
      for (int i = 0; i < sum_width_; i += kLanes) store(sums + i, load(sums + i) * splat(decays[lane]));
    }
  }

  void add_values(int count) const {
    const Tiling tiling{heads_.size()};
    for (int tile = 0; tile < tiling.count; ++tile) {
      for (int column = 0; column < sum_width_;) {
        with_tile_shape(tiling.height(tile), (sum_width_ - column) / kLanes, [&]<int Rows, int Width> {
          value_tile<Rows, Width>(tiling.first_row(tile), column, count);
          column += Width * kLanes;
        });
      }
    }
  }

  template <int Rows, int Width>
  [[gnu::noinline]] void value_tile(int lane, int column, int count) const {
    float* sums = sums_ + lane * sum_width_ + column;
    Tile<Rows, Width> tile(sums, sum_width_);
    for (ptrdiff_t key = 0; key < count; ++key) {
      const float* value = page_ + key * stride_ + column;
      tile.add(scores_ + key * kLanes + lane, 1, [&](int i) { return load(value + i * kLanes); });
    }
    tile.save(sums, sum_width_);
  }

  void write_out() const {
    float totals[kLanes];
    store(totals, totals_);
    const int rank = args_.out.columns;
    for (int lane = 0; lane < heads_.size(); ++lane) {
      float* out = args_.out.at(token_, heads_.begin + lane);
      for (int i = 0; i < rank; i += kLanes) {
        store(out + i, load(sums_ + lane * sum_width_ + i) / splat(totals[lane]), rank - i);
      }
    }
  }

  const LatentAttentionArgs& args_;
  const int token_;
  const Range heads_;
  const int stride_;
  const int sum_width_;
  float* const queries_;
  float* const page_;
  float* const sums_;
  const char* next_page_ = nullptr;
  Vec peaks_ = splat(-std::numeric_limits<float>::infinity());
  Vec totals_ = splat(0);
  float scores_[kPageKeys * kLanes];
};

class LatentAttention final : public Kernel {
 public:
  explicit LatentAttention(const LatentAttentionArgs& args)
      : args_(args), head_groups_(ceil_div(args.out.count, kLanes)) {}

  int plan(int) override {
    request_of_.clear();
    for (int request = 0; request < args_.request_rows.size; ++request) {
      const int end = checked("the query end", args_.query_starts[request + 1], args_.out.rows + 1);
      request_of_.resize(end, args_.request_rows[request]);
    }
    return static_cast<int>(request_of_.size()) * head_groups_;
  }

  void run(int task, Scratch& scratch) const override {
    // Later tokens see more keys, so they go first.
    const int token = static_cast<int>(request_of_.size()) - 1 - task / head_groups_;
    const int position =
        checked("the position", args_.positions[token], args_.block_table.columns * args_.cache.block_size);
    const int32_t* blocks = args_.block_table.at("the request row", request_of_[token]);
    TokenAttention attention(args_, token, share(args_.out.count, head_groups_, task % head_groups_), scratch);
    with_element_type(args_.cache.dtype, [&]<class Element>(Element) { attention.run<Element>(blocks, position + 1); });
  }

 private:
  const LatentAttentionArgs args_;
  const int head_groups_;
  std::vector<int> request_of_;
};

}  // namespace

KernelPtr make_latent_attention(const LatentAttentionArgs& args) { return std::make_unique<LatentAttention>(args); }

}  // namespace surefoot::SUREFOOT_ISA
