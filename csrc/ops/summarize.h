// Keeps a request's recent rows, and pools groups of them into summaries.
#pragma once

#include "ops/common/rope.h"
#include "ops/sparse_attention.h"

namespace surefoot::SUREFOOT_ISA {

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
    const RingBuffer& history = args_.history;
    const Sequence sequence = args_.step.at(entry, history.recent.rows);
    const int end = sequence.position + sequence.tokens.size();
    for (int position = std::max(sequence.position, end - history.ring()); position < end; ++position) {
      std::copy_n(history.at(sequence, position), history.rows.columns, history.kept(sequence, position));
    }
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
    list_tokens(args_.step, args_.inputs.recent.rows, ends_);
    std::erase_if(ends_, [&](const BatchToken& token) { return (token.position() + 1) % ratio_ != 0; });
    return static_cast<int>(ends_.size());
  }

  void run(int task, Scratch& scratch) const override {
    const BatchToken last = ends_[task];
    const int group = args_.compressed.seen_from(last.position()) - 1, turned = args_.rope_table.columns;
    float* entry = scratch.take<float>(width_);
    pool(last.sequence, group * ratio_, entry, scratch);
    rms_norm(entry, args_.norm, width_, args_.epsilon, entry);
    rotate_pairs(entry + width_ - turned, args_.rope_table.at("the position", group * ratio_), turned / 2);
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

inline void rotate_pairs_row(const RotatePairsArgs& args, int row) {
  const float* cosines = args.rope_table.at("the position", args.positions[row]);
  for (int head = 0; head < args.heads.count; ++head) {
    turn_pairs(args.heads.at(row, head), cosines, args.heads.columns / 2, args.backwards ? -1 : 1);
  }
}

inline KernelPtr make_rotate_pairs(const RotatePairsArgs& args) {
  return std::make_unique<Rowwise<RotatePairsArgs, rotate_pairs_row>>(args, args.heads.count * args.heads.columns);
}

inline KernelPtr make_cache_window(const CacheWindowArgs& args) { return std::make_unique<CacheWindow>(args); }

inline KernelPtr make_compress_kv(const CompressKVArgs& args) { return std::make_unique<CompressKV>(args); }

}  // namespace surefoot::SUREFOOT_ISA
