// One formula serves prefill, decode and verify.
//
// The keys are cut into KV splits, fixed by absolute position. Each split's softmax starts afresh and runs over its
// segments, and the splits are merged in order, so threads can share a long context. A query never multiplies a value
// that it may not see, not even by zero, so its result cannot depend on the queries beside it.
#include "ops/paged_attention.h"

#include <atomic>
#include <cmath>
#include <limits>
#include <vector>

#include "gemm/microkernel.h"
#include "ops/common/rope.h"
#include "ops/common/rowwise.h"

namespace surefoot::SUREFOOT_ISA {
namespace {

void rope_row(const RopeArgs& args, int row) {
  const float* cosines = args.rope_table.at("the position", args.positions[row]);
  for (int head = 0; head < args.heads.count; ++head) {
    rotate_halves(args.heads.at(row, head), cosines, args.rope_table.columns / 2);
  }
}

template <class Element>
void rope_cache_row(const RopeCacheArgs& args, int row) {
  const KVCache cache = args.cache;
  const int dim = cache.head_dim;
  const int half = args.rope_table.columns / 2;
  float* values = args.qkv[row] + args.qkv.columns - cache.heads * dim;
  const float* keys = values - cache.heads * dim;
  const float* cosines = args.rope_table.at("the position", args.positions[row]);
  for (float* head = args.qkv[row]; head < values; head += dim) rotate_halves(head, cosines, half);

  if (args.slots[row] < 0) return;
  const int block = checked("the cache block", args.slots[row] / cache.block_size, cache.blocks);
  const int token = args.slots[row] % cache.block_size;
  for (int head = 0; head < cache.heads; ++head) {
    Element* key = static_cast<Element*>(cache.keys) + cache.key_offset(block, head, token);
    Element* value = static_cast<Element*>(cache.values) + cache.value_offset(block, head, token);
    for (int i = 0; i < dim; ++i) key[i * cache.block_size] = narrow<Element>(keys[head * dim + i]);
    for (int i = 0; i < dim; ++i) value[i] = narrow<Element>(values[head * dim + i]);
  }
}

float score_gain(const RelativeBias& bias, int position) {
  if (bias.log_alpha == 0) return 1;
  return 1 + bias.log_alpha * std::log(std::max(1.0f, static_cast<float>(position + 1) / bias.log_floor));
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

// The softmax over some KV splits: for each row, the weighted sum of the values, and the peak and total of the weights.
struct PartialSoftmax {
  float* data;
  int rows;
  int width;  // A multiple of the lanes.

  size_t size() const { return size_t{1} * rows * (width + kLanes); }
  float* acc(int row) const { return data + row * (width + kLanes); }
  float& peak(int row) const { return acc(row)[width]; }
  float& total(int row) const { return acc(row)[width + 1]; }

  // A row that saw none of one side's keys keeps the other's bits.
  void merge(const PartialSoftmax& later) const {
    for (int row = 0; row < rows; ++row) {
      if (total(row) == 0) {
        std::copy_n(later.acc(row), width + 2, acc(row));
      } else if (later.total(row) != 0) {
        merge_row(row, later);
      }
    }
  }

 private:
  void merge_row(int row, const PartialSoftmax& later) const {
    const float highest = std::max(peak(row), later.peak(row));
    const Vec decay = exp(splat(peak(row) - highest)), later_decay = exp(splat(later.peak(row) - highest));
    for (int i = 0; i < width; i += kLanes) {
      store(acc(row) + i, fma(load(acc(row) + i), decay, load(later.acc(row) + i) * later_decay));
    }
    store(&total(row), fma(splat(total(row)), decay, splat(later.total(row)) * later_decay), 1);
    peak(row) = highest;
  }
};

constexpr int kSplitKeys = 512;

// Consecutive tokens of one request.
struct QuerySpan {
  int request_row;
  Range tokens;
  int last_token;  // Of the request in this step.

  Range context_of(const PagedAttentionArgs& args, int token) const {
    const int slots = args.block_table.columns * args.cache.block_size;
    const int position = checked("the position", args.step.positions[token], slots);
    const int end = checked("the position", args.step.positions[args.causal ? token : last_token], slots) + 1;
    const int window = args.window > 0 ? std::min(args.window, slots) : slots;
    return {std::max(0, position - window + 1), std::min(end, position + window)};
  }

  // The splits that hold a key that one of the tokens sees.
  Range splits(const PagedAttentionArgs& args) const {
    const int begin = context_of(args, tokens.begin).begin / kSplitKeys;
    return {begin, std::max(begin + 1, ceil_div(context_of(args, tokens.end - 1).end, kSplitKeys))};
  }
};

// Its rows are the span's tokens times the query heads that share one KV head.
template <class Element>
class SpanAttention {
 public:
  SpanAttention(const PagedAttentionArgs& args, QuerySpan span, int head, Scratch& scratch)
      : args_(args),
        span_(span),
        head_(head),
        dim_(args.cache.head_dim),
        width_(args.cache.value_width()),
        group_(args.queries.columns / dim_ / args.cache.heads),
        tiling_{span.tokens.size() * group_},
        queries_(scratch.take<float>(tiling_.rows * width_)),
        scores_(scratch.take<float>(tiling_.rows * kScoreStride)),
        acc_(scratch.take<float>(tiling_.rows * width_)),
        states_(scratch.take<float>(tiling_.rows * args.bias.rank())),
        rows_(scratch.take<Row>(tiling_.rows)) {}

  // Writes each row's softmax over one KV split.
  void run(int split, const PartialSoftmax& result) {
    const Range context = start_rows();
    const int begin = std::max(split * kSplitKeys, context.begin - context.begin % kSegmentKeys);
    const int end = std::min((split + 1) * kSplitKeys, context.end);
    for (int first_key = begin; first_key < end; first_key += kSegmentKeys) {
      find_pages(first_key, {std::max(context.begin, first_key), std::min(end, first_key + kSegmentKeys)});
      score_keys();
      if (args_.bias.rank() > 0) add_biases(first_key);
      for (int row = 0; row < tiling_.rows; ++row) weigh_scores(row, first_key);
      add_values();
    }
    for (int row = 0; row < tiling_.rows; ++row) {
      std::copy_n(acc_ + row * width_, width_, result.acc(row));
      result.peak(row) = rows_[row].peak;
      result.total(row) = sum_lanes(rows_[row].totals);
    }
  }

  void write_out(const PartialSoftmax& result) const {
    for (int row = 0; row < tiling_.rows; ++row) {
      Vec total = splat(result.total(row));
      if (args_.sinks) total = total + exp(splat(args_.sinks[head_ * group_ + row % group_] - result.peak(row)));
      float* out = head_in(args_.out, row);
      for (int i = 0; i < dim_; i += kLanes) store(out + i, load(result.acc(row) + i) / total, dim_ - i);
    }
  }

 private:
  static constexpr int kSegmentPages = 16;  // A page is the 16 tokens of one vector of keys.
  static constexpr int kSegmentKeys = kSegmentPages * kLanes;
  static constexpr int kScoreStride = kSegmentKeys + (kWidestTile - 1) * kLanes;  // A tile may start at the last page.
  static constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

  struct Row {
    Vec totals;  // The softmax's denominator, by lane.
    float peak;
    Range context;
    Range visible;  // The part of the context in this segment, counted from its start.
  };

  float* head_in(const Matrix<float>& matrix, int row) const {
    return matrix[span_.tokens.begin + row / group_] + (head_ * group_ + row % group_) * dim_;
  }

  // Returns the keys that any row sees.
  Range start_rows() {
    Range all = span_.context_of(args_, span_.tokens.begin);
    for (int row = 0; row < tiling_.rows; ++row) {
      const int token = span_.tokens.begin + row / group_, rank = args_.bias.rank();
      const Range context = span_.context_of(args_, token);
      const float gain = score_gain(args_.bias, args_.step.positions[token]);
      rows_[row] = {splat(0), kMinusInfinity, context, {}};
      all = {std::min(all.begin, context.begin), std::max(all.end, context.end)};
      const float* query = head_in(args_.queries, row);
      for (int i = 0; i < dim_; i += kLanes) {
        store(queries_ + row * width_ + i, load(query + i, dim_ - i) * splat(args_.scale * gain));
        store(acc_ + row * width_ + i, splat(0));
      }
      for (int i = 0; i < rank; ++i) {
        states_[row * rank + i] = args_.bias.states[token][(head_ * group_ + row % group_) * rank + i] * gain;
      }
    }
    return all;
  }

  void find_pages(int first_key, Range seen) {
    const KVCache& cache = args_.cache;
    const int32_t* blocks = args_.block_table[span_.request_row];
    pages_ = {(seen.begin - first_key) / kLanes, ceil_div(seen.end - first_key, kLanes)};
    for (int page = pages_.begin; page < pages_.end; ++page) {
      const int key = first_key + page * kLanes;
      const int block = checked("the cache block", blocks[key / cache.block_size], cache.blocks);
      const int token = key % cache.block_size;
      keys_[page] = static_cast<const Element*>(cache.keys) + cache.key_offset(block, head_, token);
      values_[page] = static_cast<const Element*>(cache.values) + cache.value_offset(block, head_, token);
    }
    // A wide tile and its prefetch run past the last page, and meet that page again.
    std::fill_n(keys_ + pages_.end, 2 * kWidestTile, keys_[pages_.end - 1]);
    std::fill_n(values_ + pages_.end, 2 * kWidestTile, values_[pages_.end - 1]);
  }

  void score_keys() const {
    for (int page = pages_.begin; page < pages_.end; page += tiling_.width) {
      for (int tile = 0; tile < tiling_.count; ++tile) {
        with_tile_shape(tiling_.height(tile), tiling_.width,
                        [&]<int Rows, int Width> { score_tile<Rows, Width>(tiling_.first_row(tile), page); });
      }
    }
  }

  template <int Rows, int Width>
  [[gnu::noinline]] void score_tile(int row, int page) const {
    MicroKernel<Rows, Width> tile(nullptr, 0);
    const float* queries = queries_ + row * width_;
    const ptrdiff_t key_stride = args_.cache.block_size;
    for (ptrdiff_t d = 0; d < dim_; ++d) {
      SUREFOOT_UNROLL
      for (int i = 0; i < Width; ++i) {
        __builtin_prefetch(keys_[page + Width + i] + d * key_stride);
        __builtin_prefetch(values_[page + i] + d * kLanes);
      }
      tile.add(queries + d, width_, [&](int i) { return load(keys_[page + i] + d * key_stride); });
    }
    tile.save(scores_ + row * kScoreStride + page * kLanes, kScoreStride);
  }

  void add_biases(int first_key) const {
    for (int row = 0; row < tiling_.rows; row += group_) {
      const Matrix<float> scores = {scores_ + row * kScoreStride, group_, kSegmentKeys, kScoreStride};
      const int position = args_.step.positions[span_.tokens.begin + row / group_];
      BiasedHeads{args_.bias, states_ + row * args_.bias.rank(), scores, position}.add(first_key);
    }
  }

  // Turns a row's scores into weights against its running peak, and rescales what it has summed so far.
  void weigh_scores(int index, int first_key) {
    Row& row = rows_[index];
    row.visible = {std::clamp(row.context.begin - first_key, 0, kSegmentKeys),
                   std::clamp(row.context.end - first_key, 0, kSegmentKeys)};
    if (row.visible.size() <= 0) return;
    float* scores = scores_ + index * kScoreStride;
    const int padded = round_up(row.visible.end, kLanes);
    std::fill_n(scores, row.visible.begin, kMinusInfinity);
    store(scores + row.visible.end, splat(kMinusInfinity));
    const float peak = std::max(row.peak, max_of(scores, padded));
    const Vec decay = exp(splat(row.peak - peak));
    Vec totals = row.totals * decay;
    for (int i = 0; i < padded; i += kLanes) {
      const Vec weights = exp(load(scores + i) - splat(peak));
      store(scores + i, weights);
      totals = totals + weights;
    }
    row.totals = totals;
    row.peak = peak;
    float* acc = acc_ + index * width_;
    for (int i = 0; i < width_; i += kLanes) store(acc + i, load(acc + i) * decay);
  }

  void add_values() const {
    for (int tile = 0; tile < tiling_.count; ++tile) {
      const Range rows = {tiling_.first_row(tile), tiling_.first_row(tile + 1)};
      // The keys that all these rows see go through one tile, and those before and after them row by row.
      Range shared = {0, kSegmentKeys};
      for (int row = rows.begin; row < rows.end; ++row) {
        shared = {std::max(shared.begin, rows_[row].visible.begin), std::min(shared.end, rows_[row].visible.end)};
      }
      if (shared.size() <= 0) shared = {0, 0};
      for (int row = rows.begin; row < rows.end; ++row)
        add_values({row, row + 1}, {rows_[row].visible.begin, shared.begin});
      add_values(rows, shared);
      for (int row = rows.begin; row < rows.end; ++row) {
        add_values({row, row + 1}, {std::max(shared.end, rows_[row].visible.begin), rows_[row].visible.end});
      }
    }
  }

  void add_values(Range rows, Range keys) const {
    if (keys.size() <= 0) return;
    for (int column = 0; column < width_;) {
      const int vecs_left = (width_ - column) / kLanes;
      with_tile_shape(rows.size(), vecs_left, [&]<int Rows, int Width> {
        value_tile<Rows, Width>(rows.begin, column, keys);
        column += Width * kLanes;
      });
    }
  }

  template <int Rows, int Width>
  [[gnu::noinline]] void value_tile(int row, int column, Range keys) const {
    const ptrdiff_t width = width_;
    float* acc = acc_ + row * width + column;
    const float* weights = scores_ + row * kScoreStride;
    MicroKernel<Rows, Width> tile(acc, width);
    for (ptrdiff_t key = keys.begin; key < keys.end;) {
      const Element* value = values_[key / kLanes] + key % kLanes * width + column;
      const ptrdiff_t page_end = std::min<ptrdiff_t>(keys.end, (key / kLanes + 1) * kLanes);
      for (; key < page_end; ++key) {
        tile.add(weights + key, kScoreStride, [&](int i) { return load(value + i * kLanes); });
        value += width;
      }
    }
    tile.save(acc, width);
  }

  const PagedAttentionArgs& args_;
  const QuerySpan span_;
  const int head_;
  const int dim_;
  const int width_;
  const int group_;
  const Tiling tiling_;
  float* const queries_;
  float* const scores_;
  float* const acc_;
  float* const states_;
  Row* const rows_;
  Range pages_ = {};  // Those of the segment that hold a key that a row sees.
  const Element* keys_[kSegmentPages + 2 * kWidestTile];
  const Element* values_[kSegmentPages + 2 * kWidestTile];
};

// A task is a span and a KV head, with all its splits. If that would leave threads idle it is one split, and
// whichever finishes last merges them. The bits are the same.
template <class Element>
class PagedAttention final : public Kernel {
 public:
  explicit PagedAttention(const PagedAttentionArgs& args)
      : args_(args), group_(args.queries.columns / args.cache.head_dim / args.cache.heads) {}

  int plan(int threads) override {
    list_spans();
    const int heads = args_.cache.heads, wholes = static_cast<int>(spans_.size()) * heads;
    shared_ = nullptr;
    if (threads == 1 || wholes >= threads * kFewestTasksPerThread) return wholes;
    // Kernels run one at a time on the thread that plans them, so they can all use one.
    thread_local SharedSplits shared;
    shared.tasks.clear();
    size_t floats = 0;
    for (int whole = 0; whole < wholes; ++whole) {
      const QuerySpan& span = spans_[whole / heads];
      const Range splits = span.splits(args_);
      for (int split = splits.begin; split < splits.end; ++split) shared.tasks.push_back({whole, split, floats});
      floats += splits.size() * partial_softmax(span, nullptr).size();
    }
    if (static_cast<int>(shared.tasks.size()) == wholes) return wholes;
    shared.results.resize(std::max(floats, shared.results.size()));
    shared.finished.assign(wholes, 0);
    shared_ = &shared;
    return static_cast<int>(shared.tasks.size());
  }

  void run(int task, Scratch& scratch) const override {
    const int whole = shared_ ? shared_->tasks[task].whole : task;
    const QuerySpan& span = spans_[whole / args_.cache.heads];
    const Range splits = span.splits(args_);
    const size_t size = partial_softmax(span, nullptr).size();
    SpanAttention<Element> attention(args_, span, whole % args_.cache.heads, scratch);
    float* results = shared_ ? &shared_->results[shared_->tasks[task].offset] : scratch.take<float>(2 * size);
    const PartialSoftmax merged = partial_softmax(span, results);
    if (shared_) {
      const int split = shared_->tasks[task].split;
      attention.run(split, partial_softmax(span, results + (split - splits.begin) * size));
      if (++std::atomic_ref(shared_->finished[whole]) < splits.size()) return;
      for (int i = 1; i < splits.size(); ++i) merged.merge(partial_softmax(span, results + i * size));
    } else {
      attention.run(splits.begin, merged);
      for (int split = splits.begin + 1; split < splits.end; ++split) {
        attention.run(split, partial_softmax(span, results + size));
        merged.merge(partial_softmax(span, results + size));
      }
    }
    attention.write_out(merged);
  }

 private:
  static constexpr int kSpanRows = 48;
  static constexpr int kFewestTasksPerThread = 8;

  struct SharedSplits {
    struct Task {
      int whole;
      int split;
      size_t offset;  // Of the whole's results.
    };
    std::vector<Task> tasks;
    std::vector<float> results;
    std::vector<int> finished;
  };

  void list_spans() {
    const int span_tokens = ceil_div(kSpanRows, group_);
    spans_.clear();
    for (int entry = 0; entry < args_.step.request_rows.size; ++entry) {
      const auto [row, tokens, position] = args_.step.at(entry, args_.block_table.rows);
      // Later tokens see more keys, so they go first and the short tasks fill the gaps at the end.
      for (int last = tokens.end; last > tokens.begin; last -= span_tokens) {
        spans_.push_back({row, {std::max(tokens.begin, last - span_tokens), last}, tokens.end - 1});
      }
    }
  }

  PartialSoftmax partial_softmax(const QuerySpan& span, float* data) const {
    return {data, span.tokens.size() * group_, args_.cache.value_width()};
  }

  const PagedAttentionArgs args_;
  const int group_;
  std::vector<QuerySpan> spans_;
  SharedSplits* shared_ = nullptr;
};

}  // namespace

KernelPtr make_rope(const RopeArgs& args) { return rowwise<rope_row>(args, args.heads.count * args.heads.columns); }

KernelPtr make_rope_cache(const RopeCacheArgs& args) {
  return with_element_type(args.cache.dtype, [&]<class Element>(Element) {
    return rowwise<rope_cache_row<Element>>(args, args.qkv.columns);
  });
}

KernelPtr make_paged_attention(const PagedAttentionArgs& args) {
  return with_element_type(args.cache.dtype, [&]<class Element>(Element) -> KernelPtr {
    return std::make_unique<PagedAttention<Element>>(args);
  });
}

}  // namespace surefoot::SUREFOOT_ISA
