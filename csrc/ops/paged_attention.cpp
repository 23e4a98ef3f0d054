// One formula serves prefill, decode and verify.
//
// The keys are cut into KV splits, fixed by absolute position. Each split's softmax starts afresh, and the splits are
// merged in order, so threads can share a context. A query never multiplies a value that it may not see, not even by
// zero, so its result cannot depend on the queries beside it.
#include "ops/paged_attention.h"

#include <atomic>
#include <cmath>
#include <limits>
#include <span>
#include <vector>

#include "gemm/microkernel.h"
#include "ops/common/attention_factors.h"
#include "ops/common/rope.h"
#include "ops/common/rowwise.h"
#include "simd/elementary.h"

namespace surefoot::SUREFOOT_ISA {
namespace {

[[maybe_unused]] void rope_row(const RopeArgs& args, int row) {
  const float* cosines = args.rope_table.at("the position", args.positions[row]);
  for (int head = 0; head < args.heads.count; ++head) {
    rotate_halves(args.heads.at(row, head), cosines, args.rope_table.columns / 2);
  }
}

// Rounds `count` floats for the cache, and writes them `stride` apart.
template <class Element>
SUREFOOT_INLINE void write_head(const float* from, int count, Element* to, ptrdiff_t stride) {
  if constexpr (std::is_same_v<Element, BFloat16>) {
    for (int i = 0; i < count; i += kLanes) {
      uint32_t lanes[kLanes];
      const Vec factors = RoundedFactors::round(load(from + i, count - i));
      std::memcpy(lanes, &factors, sizeof lanes);
      const auto write = [&](int lane) { to[(i + lane) * stride].bits = lanes[lane] >> 16; };
      if (count - i >= kLanes) {
        for (int lane = 0; lane < kLanes; ++lane) write(lane);
      } else {
        for (int lane = 0; lane < count - i; ++lane) write(lane);
      }
    }
  } else {
    for (int i = 0; i < count; ++i) to[i * stride] = narrow<Element>(from[i]);
  }
}

template <class Element>
void rope_cache_row(const RopeCacheArgs& args, int row) {
  const KVCache cache = args.cache;
  const int dim = cache.head_dim;
  const int half = args.rope_table.columns / 2;
  float* values = args.qkv[row] + args.qkv.columns - cache.heads * dim;
  const float* keys = values - cache.heads * dim;
  for (float* head = args.qkv[row]; head < values + cache.heads * dim; head += dim) {
    const float* weight = head < keys ? args.norms.queries : head < values ? args.norms.keys : args.norms.values;
    if (weight) rms_norm(head, weight, dim, args.norms.epsilon, head);
  }
  const float* cosines = args.rope_table.at("the position", args.positions[row]);
  for (float* head = args.qkv[row]; head < values; head += dim) rotate_halves(head, cosines, half);

  if (args.slots[row] < 0) return;
  const int block = checked("the cache block", args.slots[row] / cache.block_size, cache.blocks);
  const int token = args.slots[row] % cache.block_size;
  for (int head = 0; head < cache.heads; ++head) {
    Element* key = static_cast<Element*>(cache.keys) + cache.key_offset(block, head, token);
    Element* value = static_cast<Element*>(cache.values) + cache.value_offset(block, head, token);
    if constexpr (std::is_same_v<Element, Float8>) {
      BFloat16* scales = cache.key_scale(block, head, token);
      scales[0] = write_codes(keys + head * dim, dim, key, cache.block_size);
      scales[cache.block_size] = write_codes(values + head * dim, dim, value, 1);
    } else {
      write_head(keys + head * dim, dim, key, cache.block_size);
      write_head(values + head * dim, dim, value, 1);
    }
  }
}

float score_gain(const RelativeBias& bias, int position) {
  if (bias.log_alpha == 0) return 1;
  return 1 + bias.log_alpha * log(std::max(1.0f, static_cast<float>(position + 1) / bias.log_floor));
}

// Adds the relative bias for some heads of one token, whose scores for the keys from `first_key` on are in `scores`.
struct BiasedHeads {
  const RelativeBias& bias;
  const float* states;  // Times the gain.
  Matrix<float> scores;
  int position;

  // It may add to the 15 floats after a row of scores too.
  void add(int first_key) const {
    const int shift = bias.extent() - 1 - position + first_key;  // From a score's column to its profiles'.
    const int end = std::min(scores.columns, bias.extent() - shift);
    const Tiling tiling{scores.rows};
    for (int tile = 0; tile < tiling.count; ++tile) {
      for (int key = std::max(0, -shift); key < end;) {
        with_tile_shape(tiling.height(tile), ceil_div(end - key, kLanes), [&]<int Rows, int Width> {
          add_tile<Rows, Width>(tiling.first_row(tile), key, key + shift);
          key += Width * kLanes;
        });
      }
    }
  }

 private:
  template <int Rows, int Width>
  [[gnu::noinline]] void add_tile(int row, int key, int column) const {
    const int rank = bias.rank(), left = bias.extent() - column;
    MicroKernel<Rows, Width> tile(scores[row] + key, scores.stride);
    for (int line = 0; line < rank; ++line) {
      const float* profile = bias.profiles[line] + column;
      tile.add(states + row * rank + line, rank, [&](int i) { return load(profile + i * kLanes, left - i * kLanes); });
    }
    tile.save(scores[row] + key, scores.stride);
  }
};

constexpr int kSplitKeys = 128;
constexpr int kSplitPages = kSplitKeys / kLanes;  // A page is the 16 tokens of one vector of keys.
constexpr int kScoreStride = kSplitKeys + kLanes;
// The peak of a row that has seen no key. Differences of infinities would be NaN.
constexpr float kNoPeak = std::numeric_limits<float>::lowest();

Range overlap(Range a, Range b) { return {std::max(a.begin, b.begin), std::min(a.end, b.end)}; }
Range pages_of(Range keys) { return {keys.begin / kLanes, ceil_div(keys.end, kLanes)}; }

// The softmax over some KV splits. A row has a peak, the weighted sum of the values, and the weights' total by lane.
struct PartialSoftmax {
  float* peaks;
  float* first_sums;
  int rows;
  int stride;

  static size_t floats(int rows, int width) { return round_up(rows, kLanes) + size_t{1} * rows * (width + kLanes); }
  static PartialSoftmax in(float* data, int rows, int width) {
    return {data, data + round_up(rows, kLanes), rows, width + kLanes};
  }

  float* sums(int row) const { return first_sums + row * stride; }
  float* totals(int row) const { return sums(row + 1) - kLanes; }
  PartialSoftmax part(int first, int count) const { return {peaks + first, sums(first), count, stride}; }
  void pad_peaks() const { store(peaks + (rows - 1) / kLanes * kLanes, splat(kNoPeak)); }

  // A row that saw none of one side's keys keeps the other's values, though not the sign of a zero.
  void merge(const PartialSoftmax& later) const {
    for (int first = 0; first < rows; first += kLanes) {
      const Vec own = load(peaks + first), other = load(later.peaks + first), highest = max(own, other);
      float decays[2][kLanes];
      store(decays[0], exp(own - highest));
      store(decays[1], exp(other - highest));
      store(peaks + first, highest);
      float* to = sums(first);
      const float* from = later.sums(first);
      for (int lane = 0; lane < std::min(kLanes, rows - first); ++lane) {
        const Vec decay = splat(decays[0][lane]), later_decay = splat(decays[1][lane]);
        for (const float* end = to + stride; to < end; to += kLanes, from += kLanes) {
          store(to, fma(load(to), decay, load(from) * later_decay));
        }
      }
    }
  }
};

// Consecutive tokens of one request.
struct QuerySpan {
  int request_row;
  Range tokens;
  int last_token;  // Of the request in this step.
  Range keys;      // Those that any of the tokens sees.

  Range context_of(const PagedAttentionArgs& args, int token) const {
    const int slots = args.block_table.columns * args.cache.block_size;
    const int position = checked("the position", args.step.positions[token], slots);
    const int window = args.window > 0 ? std::min(args.window, slots) : slots;
    const int begin = std::max(0, position - window + 1);
    if (args.last_keys.data) return {begin, checked("the last key", args.last_keys[token], slots) + 1};
    const int end = checked("the position", args.step.positions[args.causal ? token : last_token], slots) + 1;
    return {begin, std::min(end, position + window)};
  }

  Range splits() const {
    const int begin = keys.begin / kSplitKeys;
    return {begin, std::max(begin + 1, ceil_div(keys.end, kSplitKeys))};
  }
};

// Where one KV head's part of a split lies in the cache.
template <class Element>
struct SplitPages {
  int first_key;
  Range seen;  // The keys that the span sees, counted from the first. Only their pages may be read.
  const Element* keys[kSplitPages];
  const Element* values[kSplitPages];
  const BFloat16* scales[kSplitPages];
  const Element* key_memory[kSplitPages];  // For prefetches. A block's pages of keys are interleaved.

  SplitPages(const PagedAttentionArgs& args, const QuerySpan& span, int head, int split)
      : first_key(split * kSplitKeys),
        seen(overlap({span.keys.begin - first_key, span.keys.end - first_key}, {0, kSplitKeys})) {
    const KVCache& cache = args.cache;
    const int32_t* blocks = args.block_table[span.request_row];
    const Range pages = pages_of(seen);
    std::fill_n(key_memory, kSplitPages, static_cast<const Element*>(cache.keys));
    auto [index, token] = std::div(first_key + pages.begin * kLanes, cache.block_size);
    for (int page = pages.begin; page < pages.end; ++page, token += kLanes) {
      if (token == cache.block_size) ++index, token = 0;
      const int block = checked("the cache block", blocks[index], cache.blocks);
      keys[page] = static_cast<const Element*>(cache.keys) + cache.key_offset(block, head, token);
      values[page] = static_cast<const Element*>(cache.values) + cache.value_offset(block, head, token);
      if (cache.scales) scales[page] = cache.key_scale(block, head, token);
      key_memory[page] = keys[page] + token * (cache.head_dim - 1);
    }
  }
};

template <class Factors, class Tile, class VectorAt>
SUREFOOT_INLINE void add_to(Tile& tile, const float* factors, ptrdiff_t stride, VectorAt vector_at) {
  tile.add(factors, stride, vector_at, [](Register a, Register b, Register sum) { return Factors::add(a, b, sum); });
}

template <class Factors, int Rows, int Width>
[[gnu::noinline]] void score_unpacked(const float* queries, ptrdiff_t stride, const float* keys, int steps,
                                      float* scores) {
  MicroKernel<Rows, Width> tile(nullptr, 0);
  for (ptrdiff_t d = 0; d < steps; ++d) {
    add_to<Factors>(tile, queries + d, stride, [&](int i) { return load(keys + (d * Width + i) * kLanes); });
  }
  tile.save(scores, kScoreStride);
}

// The attention of a span's tokens for some query heads. A group is those of one KV head, and has a row for each token
// and head.
template <class Element>
class SpanAttention {
 public:
  SpanAttention(const PagedAttentionArgs& args, const QuerySpan& span, Range heads, int group_size, Scratch& scratch)
      : args_(args),
        span_(span),
        heads_(heads),
        group_size_(group_size),
        dim_(args.cache.head_dim),
        width_(args.cache.value_width()),
        tiling_{span.tokens.size() * group_size},
        queries_(scratch.take<float>(span.tokens.size() * heads.size() * width_)),
        scores_(scratch.take<float>(tiling_.rows * kScoreStride)),
        states_(scratch.take<float>(span.tokens.size() * heads.size() * args.bias.rank())),
        contexts_(scratch.take<Range>(tiling_.rows)),
        visible_(scratch.take<Range>(tiling_.rows)),
        tiles_(scratch.take<Tile>(tiling_.count), tiling_.count),
        widest_(widest(ceil_div(tiling_.rows, tiling_.count))),
        pace_(ceil_div(kTerms * kLanes * sizeof(Element), tiling_.count)),
        unpacked_(tiling_.count < kFewestTilesToUnpack
                      ? nullptr
                      : scratch.take<float>(std::max(width_, kSplitKeys) * kWidestTile * kLanes)) {
    for (int tile = 0; tile < tiling_.count; ++tile) {
      tiles_[tile] = {tile, {tiling_.first_row(tile), tiling_.first_row(tile + 1)}, {}, {}};
    }
    read_queries();
  }

  // Writes one group's softmax over a KV split, and meanwhile fetches the keys that come next.
  void run(int group, const SplitPages<Element>& split, const SplitPages<Element>& next,
           const PartialSoftmax& all_groups) const {
    const PartialSoftmax result = all_groups.part(group * tiling_.rows, tiling_.rows);
    if (group == 0) {
      find_visible(split);
      all_groups.pad_peaks();
    }
    if constexpr (kScaled) prefetch_scales(next);
    score_keys(split, queries_ + group * tiling_.rows * width_);
    if constexpr (kScaled) scale_scores(split);
    if (args_.bias.rank() > 0) add_biases(split.first_key, states_ + group * tiling_.rows * args_.bias.rank());
    find_peaks(result);
    weigh_scores(split, result);
    add_values(split, next, result);
  }

  void write_out(const PartialSoftmax& result) const {
    for_each_row([&](int row, int token, int head) {
      Vec total = splat(sum_lanes(load(result.totals(row))));
      if (args_.sinks) total = total + exp(splat(args_.sinks[head] - result.peaks[row]));
      float* out = args_.out[token] + head * dim_;
      // Adding zero gives every zero one sign.
      for (int i = 0; i < dim_; i += kLanes) store(out + i, load(result.sums(row) + i) / total + splat(0), dim_ - i);
    });
  }

 private:
  using Factors = FactorsFor<Element>;
  static constexpr int kTerms = Factors::kTerms;
  static constexpr bool kScaled = std::is_same_v<Element, Float8>;
  // With so many tiles of rows, keys and values are made ready once for all of them.
  static constexpr int kFewestTilesToUnpack = 4;

  // Rows whose sums are in registers together.
  struct Tile {
    int number;
    Range rows;
    Range seen;    // The keys of the split that any of them sees,
    Range shared;  // and those that they all see, in whole terms.
  };

  // Enough sums to hide the latency of a multiply-add, and no spills.
  static constexpr int widest(int rows) {
    return rows == 1 ? kWidestTile : std::max(tile_width(rows), kTileVecs / kTileRows);
  }

  // As `with_tile_shape`, but a low tile is wider, as it has only one split's keys to work on.
  template <int Rows = kTileRows, int Width = widest(Rows), class Function>
  SUREFOOT_INLINE static void with_shape(int rows, int width, Function function) {
    if constexpr (Rows > 1) {
      if (rows < Rows) return with_shape<Rows - 1>(rows, width, function);
    }
    if constexpr (Width > 1) {
      if (width < Width) return with_shape<Rows, Width / 2>(rows, width, function);
    }
    function.template operator()<Rows, Width>();
  }

  // How many of `vectors` all the tiles can take at once.
  int step(int vectors) const { return std::bit_floor(static_cast<unsigned>(std::min(vectors, widest_))); }

  template <class Function>
  void for_each_row(Function function) const {
    for (int first = heads_.begin, row = 0; first < heads_.end; first += group_size_) {
      for (int token = span_.tokens.begin; token < span_.tokens.end; ++token) {
        for (int head = first; head < first + group_size_; ++head) function(row++, token, head);
      }
    }
  }

  void read_queries() const {
    const int rank = args_.bias.rank();
    for_each_row([&](int row, int token, int head) {
      if (row < tiling_.rows) contexts_[row] = span_.context_of(args_, token);
      const float gain = score_gain(args_.bias, args_.step.positions[token]);
      const float* query = args_.queries[token] + head * dim_;
      for (int i = 0; i < dim_; i += kLanes) {
        const Vec scaled = load(query + i, dim_ - i) * splat(args_.scale * gain);
        Factors::store(queries_ + row * width_, i, Factors::round(scaled));
      }
      for (int i = 0; i < rank; ++i) states_[row * rank + i] = args_.bias.states[token][head * rank + i] * gain;
    });
  }

  void prefetch_page(const Element* page) const {
    for (int i = 0; i < dim_ * kLanes; i += kLineBytes / sizeof(Element)) __builtin_prefetch(page + i);
  }

  void prefetch_scales(const SplitPages<Element>& split) const {
    const Range pages = pages_of(split.seen);
    for (int page = pages.begin; page < pages.end; ++page) __builtin_prefetch(split.scales[page]);
  }

  void find_visible(const SplitPages<Element>& split) const {
    for (Tile& tile : tiles_) {
      Range seen = {kSplitKeys, 0}, shared = split.seen;
      for (int row = tile.rows.begin; row < tile.rows.end; ++row) {
        Range own = overlap({contexts_[row].begin - split.first_key, contexts_[row].end - split.first_key}, split.seen);
        if (own.size() > 0) {
          seen = {std::min(seen.begin, own.begin), std::max(seen.end, own.end)};
        } else {
          own = {0, 0};
        }
        visible_[row] = own;
        shared = overlap(shared, own);
      }
      shared = whole_terms(shared);
      tile.seen = seen;
      tile.shared = shared.size() > 0 ? shared : Range{seen.begin, seen.begin};
    }
  }

  void score_keys(const SplitPages<Element>& split, const float* queries) const {
    const Range pages = pages_of(split.seen);
    for (int page = pages.begin, width; page < pages.end; page += width) {
      width = step(pages.end - page);
      if (unpacked_) unpack_keys(split.keys + page, width);
      int fetched = page;
      for (const Tile& tile : tiles_) {
        if (unpacked_ && fetched < page + width) prefetch_page(split.values[fetched++]);
        if (tile.seen.end <= page * kLanes || tile.seen.begin >= (page + width) * kLanes) continue;
        const float* rows = queries + tile.rows.begin * width_;
        float* scores = scores_ + tile.rows.begin * kScoreStride + page * kLanes;
        with_shape(tile.rows.size(), width, [&]<int Rows, int Width> {
          if (!unpacked_) return score_tile<Rows, Width>(rows, split, page, tile.number, scores);
          score_unpacked<Factors, Rows, Width>(rows, width_, unpacked_, dim_ / kTerms, scores);
        });
      }
    }
  }

  void unpack_keys(const Element* const* pages, int count) const {
    const ptrdiff_t stride = args_.cache.block_size, dim = dim_;
    for (int i = 0; i < count; ++i) {
      float* to = unpacked_ + i * kLanes;
      const Element* from = pages[i];
      for (ptrdiff_t d = 0; d < dim; d += kTerms, to += count * kLanes) {
        store(to, Factors::load_keys(from + d * stride, stride));
      }
    }
  }

  template <int Rows, int Width>
  [[gnu::noinline]] void score_tile(const float* queries, const SplitPages<Element>& split, int page, int tile_number,
                                    float* scores) const {
    MicroKernel<Rows, Width> tile(nullptr, 0);
    const ptrdiff_t width = width_, steps = dim_ / kTerms, pace = pace_;
    const auto add_terms = [&](ptrdiff_t stride) __attribute__((always_inline)) {
      for (ptrdiff_t d = 0, ahead = tile_number * steps * pace; d < steps; ++d, ahead += pace) {
        add_to<Factors>(tile, queries + d, width, [&](int i) __attribute__((always_inline)) {
          __builtin_prefetch(reinterpret_cast<const char*>(split.values[page + i]) + ahead);
          return Factors::load_keys(split.keys[page + i] + d * kTerms * stride, stride);
        });
      }
    };
    // In the smallest blocks, one load gets both terms of a pair.
    kTerms > 1 && args_.cache.block_size == kLanes ? add_terms(kLanes) : add_terms(args_.cache.block_size);
    tile.save(scores, kScoreStride);
  }

  SUREFOOT_INLINE static Vec scales_of(const BFloat16* page) { return load(page) * splat(kCodeGain); }

  void scale_scores(const SplitPages<Element>& split) const {
    for (int row = 0; row < tiling_.rows; ++row) {
      const Range pages = pages_of(visible_[row]);
      float* scores = scores_ + row * kScoreStride;
      for (int page = pages.begin; page < pages.end; ++page) {
        store(scores + page * kLanes, load(scores + page * kLanes) * scales_of(split.scales[page]));
      }
    }
  }

  void add_biases(int first_key, const float* states) const {
    for (int row = 0; row < tiling_.rows; row += group_size_) {
      const Matrix<float> scores = {scores_ + row * kScoreStride, group_size_, kSplitKeys, kScoreStride};
      const int position = args_.step.positions[span_.tokens.begin + row / group_size_];
      BiasedHeads{args_.bias, states + row * args_.bias.rank(), scores, position}.add(first_key);
    }
  }

  // And masks the scores that share a page with visible ones.
  void find_peaks(const PartialSoftmax& result) const {
    for (int row = 0; row < tiling_.rows; ++row) {
      const Range visible = visible_[row], pages = pages_of(visible);
      float* scores = scores_ + row * kScoreStride;
      if (visible.begin % kLanes) mask(scores, pages.begin, visible);
      if (visible.end % kLanes) mask(scores, pages.end - 1, visible);
      Vec peaks = splat(kNoPeak);
      for (int page = pages.begin; page < pages.end; ++page) peaks = max(load(scores + page * kLanes), peaks);
      result.peaks[row] = max_lanes(peaks);
    }
  }

  SUREFOOT_INLINE static void mask(float* scores, int page, Range visible) {
    static constexpr float kLaneNumbers[kLanes] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const Register begin = broadcast(visible.begin - page * kLanes), end = broadcast(visible.end - page * kLanes);
    const auto masked = [&](Register score, Register lane) {
      return (lane >= begin) & (lane < end) ? score : broadcast(kMinusInfinity);
    };
    store(scores + page * kLanes, map(masked, load(scores + page * kLanes), load(kLaneNumbers)));
  }

  // Turns the scores into weights, in place. They take in the values' scales.
  [[gnu::noinline]] void weigh_scores(const SplitPages<Element>& split, const PartialSoftmax result) const {
    for (int row = 0; row < tiling_.rows; ++row) {
      const Range pages = pages_of(visible_[row]);
      float* scores = scores_ + row * kScoreStride;
      const Vec peak = splat(result.peaks[row]);
      Vec totals = splat(0);
      for (ptrdiff_t key = pages.begin * kLanes; key < pages.end * kLanes; key += kLanes) {
        const Vec weights = Factors::weigh(load(scores + key) - peak);
        const auto scaled = [&] { return weights * scales_of(split.scales[key / kLanes] + args_.cache.block_size); };
        Factors::store(scores, key, kScaled ? Factors::round(scaled()) : weights);
        totals = totals + weights;
      }
      store(result.totals(row), totals);
    }
  }

  void add_values(const SplitPages<Element>& split, const SplitPages<Element>& next,
                  const PartialSoftmax& result) const {
    const Range upcoming = pages_of(next.seen);
    int page = upcoming.begin;
    for (int column = 0, width; column < width_; column += width * kLanes) {
      width = step((width_ - column) / kLanes);
      if (unpacked_) unpack_values(split, column, width);
      for (const Tile& tile : tiles_) {
        if (unpacked_ && page < upcoming.end) prefetch_page(next.key_memory[page++]);
        with_shape(tile.rows.size(), width,
                   [&]<int Rows, int Width> { value_tile<Rows, Width>(split, next, tile, column, result); });
      }
    }
  }

  void unpack_values(const SplitPages<Element>& split, int column, int count) const {
    const ptrdiff_t width = width_;
    const Range keys = whole_terms(split.seen);
    float* to = unpacked_ + keys.begin / kTerms * count * kLanes;
    for (size_t key = keys.begin; key < static_cast<size_t>(keys.end); key += kTerms) {
      const Element* value = split.values[key / kLanes] + key % kLanes * width + column;
      for (int i = 0; i < count; ++i, to += kLanes)
        store(to, Factors::template load_values<1>(value + i * kLanes, width, 0));
    }
  }

  // Without a key whose pair is not whole.
  static Range whole_terms(Range keys) { return {round_up(keys.begin, kTerms), keys.end / kTerms * kTerms}; }

  template <int Rows, int Width>
  [[gnu::noinline]] void value_tile(const SplitPages<Element>& split, const SplitPages<Element>& next, const Tile& own,
                                    int column, const PartialSoftmax& result) const {
    const int row = own.rows.begin;
    const Range seen = own.seen, shared = own.shared;
    const ptrdiff_t width = width_;
    const float* weights = scores_ + row * kScoreStride;
    const Range* visible = visible_ + row;
    const auto value_of = [&](size_t key) { return split.values[key / kLanes] + key % kLanes * width + column; };
    MicroKernel<Rows, Width> tile(nullptr, 0);

    // The keys that all these rows see go through the tile, and those before and after them row by row.
    const auto add_one = [](Register a, Register b, Register sum) { return Factors::add_one(a, b, sum); };
    const auto add_by_row = [&](Range keys) __attribute__((always_inline)) {
      for (int key = keys.begin; key < keys.end; ++key) {
        const Element* value = value_of(key);
        SUREFOOT_UNROLL
        for (int r = 0; r < Rows; ++r) {
          if (key < visible[r].begin || key >= visible[r].end) continue;
          const Vec weight = splat(Factors::at(weights + r * kScoreStride, key));
          SUREFOOT_UNROLL
          for (int i = 0; i < Width; ++i)
            tile.acc[r][i] = map(add_one, weight, load(value + i * kLanes), tile.acc[r][i]);
        }
      }
    };
    add_by_row({seen.begin, shared.begin});
    if (unpacked_) {
      for (ptrdiff_t at = shared.begin / kTerms; at < shared.end / kTerms; ++at) {
        add_to<Factors>(tile, weights + at, kScoreStride,
                        [&](int i) { return load(unpacked_ + (at * Width + i) * kLanes); });
      }
    } else {
      // Each half of the keys fetches four pages side by side, which memory delivers faster than one after another.
      constexpr size_t kHalf = kSplitKeys / 2, kSteps = kHalf / kTerms;
      const size_t vector = column / kLanes, pace = pace_, passes = vector / 4 * tiling_.count + own.number;
      for (size_t key = shared.begin; key < static_cast<size_t>(shared.end);) {
        const Element* value = value_of(key);
        const Element* const* upcoming = next.key_memory + key / kHalf * 4 + vector % 4;
        size_t ahead = (passes * kSteps + key % kHalf / kTerms) * pace;
        const size_t page_end = std::min<size_t>(shared.end, (key / kLanes + 1) * kLanes);
        for (; key < page_end; key += kTerms, value += kTerms * width, ahead += pace) {
          add_to<Factors>(tile, weights + key / kTerms, kScoreStride, [&](int i) {
            __builtin_prefetch(reinterpret_cast<const char*>(upcoming[i]) + ahead);
            return Factors::template load_values<Width>(value, width, i);
          });
        }
      }
    }
    add_by_row({shared.end, seen.end});
    tile.save(result.sums(row) + column, result.stride);
  }

  const PagedAttentionArgs& args_;
  const QuerySpan span_;
  const Range heads_;
  const int group_size_;
  const int dim_;
  const int width_;
  const Tiling tiling_;
  float* const queries_;
  float* const scores_;
  float* const states_;
  Range* const contexts_;
  Range* const visible_;  // The part of each row's context in this split, counted from its start.
  const std::span<Tile> tiles_;
  const int widest_;
  const int pace_;  // The bytes that a tile prefetches for each vector that it reads, so that they all take a share.
  float* const unpacked_;
};

// A task is a span, some query heads and some splits. Where tasks share the splits, whichever finishes last merges
// them. The bits are the same.
template <class Element>
class PagedAttention final : public Kernel {
 public:
  explicit PagedAttention(const PagedAttentionArgs& args)
      : args_(args), group_(args.queries.columns / args.cache.head_dim / args.cache.heads) {}

  int plan(int threads) override {
    // Kernels run one at a time on the thread that plans them, so they can all use one.
    thread_local Plan plan;
    plan_ = &plan;
    list_spans();
    int64_t total_cost = 0, total_splits = 0;
    for (const QuerySpan& span : plan.spans) {
      total_cost += cost(span);
      total_splits += span.splits().size() * args_.cache.heads;
    }
    plan.tasks.clear();
    plan.finished.clear();
    plan.floats = 0;
    const int64_t tasks =
        std::clamp<int64_t>(total_cost * args_.cache.heads / kLeastCost, threads, threads * kTasksPerThread);
    for (const QuerySpan& span : plan.spans) {
      const int wanted = threads == 1 ? 1 : 1 + (cost(span) * tasks - 1) / total_cost;
      list_tasks(span, wanted, std::clamp<int64_t>(threads / total_splits, 1, group_));
    }
    plan.results.resize(std::max(plan.floats + kLanes, plan.results.size()));
    return static_cast<int>(plan.tasks.size());
  }

  void run(int index, Scratch& scratch) const override {
    const Task& task = plan_->tasks[index];
    const QuerySpan& span = *task.span;
    const Range splits = span.splits();
    const bool shared = task.splits.size() < splits.size();
    const int rows = span.tokens.size() * task.heads.size(), width = args_.cache.value_width();
    const size_t size = PartialSoftmax::floats(rows, width);
    float* results = shared ? plan_->aligned_results() + task.offset : scratch.take<float>(2 * size);
    const auto result = [&](int number) { return PartialSoftmax::in(results + number * size, rows, width); };

    const int first_head = task.heads.begin / group_, groups = ceil_div(task.heads.size(), group_);
    const SpanAttention<Element> attention(args_, span, task.heads, task.heads.size() / groups, scratch);
    SplitPages<Element> next(args_, span, first_head, task.splits.begin);
    for (int split = task.splits.begin; split < task.splits.end; ++split) {
      const int number = split - splits.begin;
      // Neighbouring heads go in turn, as they are neighbours in each block.
      for (int group = 0; group < groups; ++group) {
        const SplitPages<Element> pages = next;
        if (group + 1 < groups) {
          next = {args_, span, first_head + group + 1, split};
        } else if (split + 1 < task.splits.end) {
          next = {args_, span, first_head, split + 1};
        }
        attention.run(group, pages, next, result(shared ? number : number > 0));
      }
      if (!shared && number > 0) result(0).merge(result(1));
    }
    if (shared) {
      if ((std::atomic_ref(plan_->finished[task.counter]) += task.splits.size()) < splits.size()) return;
      for (int number = 1; number < splits.size(); ++number) result(0).merge(result(number));
    }
    attention.write_out(result(0));
  }

 private:
  static constexpr int kSpanRows = 96;
  static constexpr int kTasksPerThread = 8;
  static constexpr int kLeastCost = 4 * kSplitKeys * kTileRows;  // Of a task, unless a thread would have none.
  static constexpr int kMostKVHeads = 8;                         // Of a task.
  static constexpr size_t kMostSharedFloats = 16 << 20;

  struct Task {
    const QuerySpan* span;
    Range heads;  // Of the queries.
    Range splits;
    size_t offset = 0;  // Of the results that it shares with the tasks of the other splits,
    int counter = 0;    // and of the count of those that are finished.
  };

  struct Plan {
    std::vector<QuerySpan> spans;
    std::vector<Task> tasks;
    std::vector<int> finished;
    std::vector<float> results;
    size_t floats;

    float* aligned_results() { return &results[-reinterpret_cast<uintptr_t>(results.data()) / sizeof(float) % kLanes]; }
  };

  void list_spans() const {
    const int span_tokens = ceil_div(kSpanRows, group_);
    plan_->spans.clear();
    for (int entry = 0; entry < args_.step.request_rows.size; ++entry) {
      const auto [row, tokens, position] = args_.step.at(entry, args_.block_table.rows);
      // Later tokens see more keys, so they go first and the short tasks fill the gaps at the end.
      for (int last = tokens.end; last > tokens.begin; last -= span_tokens) {
        QuerySpan span = {row, {std::max(tokens.begin, last - span_tokens), last}, tokens.end - 1, {}};
        span.keys = {span.context_of(args_, span.tokens.begin).begin, span.context_of(args_, last - 1).end};
        plan_->spans.push_back(span);
      }
    }
  }

  // Reading a key takes about as long as multiplying it with a tile of rows.
  int64_t cost(const QuerySpan& span) const {
    return int64_t{std::max(1, span.keys.size())} * (span.tokens.size() * group_ + kTileRows);
  }

  // Cuts long runs of splits first, then the KV heads, then single splits, and at last the groups.
  void list_tasks(const QuerySpan& span, int wanted, int group_parts) const {
    const Range splits = span.splits();
    const int kv_heads = args_.cache.heads, rows = span.tokens.size() * group_, width = args_.cache.value_width();
    const size_t floats = PartialSoftmax::floats(rows, width) * splits.size() * kv_heads;
    const int most_cuts = plan_->floats + floats > kMostSharedFloats ? 1 : splits.size();
    const int fewest_parts = ceil_div(kv_heads, std::clamp(4 * kTileRows / rows, 1, kMostKVHeads));
    const int parts = group_parts > 1 ? kv_heads * group_parts
                                      : std::clamp(ceil_div(wanted, ceil_div(most_cuts, 4)), fewest_parts, kv_heads);
    const int cuts = std::min(most_cuts, ceil_div(wanted, parts));
    const int unit = group_parts > 1 ? 1 : group_;
    for (int part = 0; part < parts; ++part) {
      const Range units = share(kv_heads * group_ / unit, parts, part), heads = {units.begin * unit, units.end * unit};
      for (int cut = 0; cut < cuts; ++cut) {
        const Range own = share(splits.size(), cuts, cut);
        plan_->tasks.push_back({&span,
                                heads,
                                {splits.begin + own.begin, splits.begin + own.end},
                                plan_->floats,
                                static_cast<int>(plan_->finished.size())});
      }
      if (cuts == 1) continue;
      plan_->finished.push_back(0);
      plan_->floats += PartialSoftmax::floats(span.tokens.size() * heads.size(), width) * splits.size();
    }
  }

  const PagedAttentionArgs args_;
  const int group_;
  Plan* plan_ = nullptr;
};

}  // namespace

#ifdef SUREFOOT_BF16_DOT

// All that gains from the dot product.
KernelPtr make_paged_attention(const PagedAttentionArgs& args) {
  if (args.cache.scales) return std::make_unique<PagedAttention<Float8>>(args);
  return std::make_unique<PagedAttention<BFloat16>>(args);
}

#else

KernelPtr make_rope(const RopeArgs& args) { return rowwise<rope_row>(args, args.heads.count * args.heads.columns); }

KernelPtr make_rope_cache(const RopeCacheArgs& args) {
  return with_cache_element(args.cache.dtype, [&]<class Element>(Element) {
    return rowwise<rope_cache_row<Element>>(args, args.qkv.columns);
  });
}

KernelPtr make_paged_attention(const PagedAttentionArgs& args) {
  return with_cache_element(args.cache.dtype, [&]<class Element>(Element) -> KernelPtr {
    return std::make_unique<PagedAttention<Element>>(args);
  });
}

#endif

}  // namespace surefoot::SUREFOOT_ISA
