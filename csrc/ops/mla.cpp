#include "ops/mla.h"

#include <vector>

#include "ops/common/fp8_cache.h"
#include "ops/common/mqa.h"
#include "ops/common/rope.h"
#include "ops/common/rowwise.h"

namespace surefoot::SUREFOOT_ISA {
namespace {

void mla_rope_cache_row(const MlaRopeCacheArgs& args, int row) {
  if (args.rope_table.data) {
    const float* cosines = args.rope_table.at("the position", args.positions[row]);
    const int half = args.queries.columns / 2;
    const auto rotate = [&](float* head) {
      args.pairs ? rotate_pairs(head, cosines, half) : rotate_halves(head, cosines, half);
    };
    for (int head = 0; head < args.queries.count; ++head) rotate(args.queries.at(row, head));
    rotate(args.entries[row] + args.cache.width - 2 * half);
  }
  const int slot = args.slots[row];
  if (slot < 0) return;
  if (!args.cache.scales) return args.cache.write(slot, args.entries[row]);
  Float8* codes = args.cache.in_slot<Float8>(slot);
  args.cache.scales[slot] = write_codes(args.entries[row], args.cache.width, codes, 1);
}

// A task is one token and up to 16 heads. Its pages are fixed by absolute position.
class MlaAttention final : public Kernel {
 public:
  explicit MlaAttention(const MlaAttentionArgs& args) : args_(args), head_groups_(ceil_div(args.out.count, kLanes)) {}

  int plan(int) override {
    args_.step.list_tokens(args_.block_table.rows, tokens_);
    return static_cast<int>(tokens_.size()) * head_groups_;
  }

  void run(int task, Scratch& scratch) const override {
    // Later tokens see more keys, so they go first.
    const BatchToken token = tokens_[tokens_.size() - 1 - task / head_groups_];
    const int position =
        checked("the position", args_.step.positions[token.index], args_.block_table.columns * args_.cache.block_size);
    const int32_t* blocks = args_.block_table[token.sequence.row];
    const Range heads = share(args_.out.count, head_groups_, task % head_groups_);
    const float* queries = pack_queries({args_.absorbed, args_.rotated}, token.index, heads, args_.scale, scratch);
    OnlineSoftmax attention(queries, heads.size(), args_.out.columns, nullptr, scratch);
    KeyPage page(args_.cache.width, scratch);
    for (int first = 0; first <= position; first += kPageKeys) {
      with_cache_element(args_.cache.dtype,
                         [&]<class Element>(Element) { fill<Element>(page, blocks, first, position + 1); });
      attention.attend(page);
    }
    attention.write_out(args_.out, token.index, heads.begin);
  }

 private:
  template <class Element>
  void fill(KeyPage& page, const int32_t* blocks, int first, int keys) const {
    const LatentCache& cache = args_.cache;
    const auto entry = [&](int key) {
      return cache.entry<Element>(blocks[key / cache.block_size], key % cache.block_size);
    };
    const Element* entries = entry(first);
    const int count = std::min(kPageKeys, keys - first);
    if constexpr (std::is_same_v<Element, Float8>) {
      const BFloat16* scales = cache.scales + (entries - static_cast<const Element*>(cache.entries)) / cache.stride();
      page.fill_by_reader(count, [&](int index) {
        const Element* codes = entries + index * cache.stride();
        const float scale = widen(scales[index]) * kCodeGain;
        return [=](int column) { return load(codes + column) * splat(scale); };
      });
    } else {
      page.fill(count, [&](int index) { return entries + index * cache.stride(); });
    }
    page.expect(first + kPageKeys < keys ? entry(first + kPageKeys) : entries);
  }

  const MlaAttentionArgs args_;
  const int head_groups_;
  std::vector<BatchToken> tokens_;
};

}  // namespace

KernelPtr make_mla_rope_cache(const MlaRopeCacheArgs& args) {
  return rowwise<mla_rope_cache_row>(args, args.cache.width + args.queries.count * args.queries.columns);
}

KernelPtr make_mla_attention(const MlaAttentionArgs& args) { return std::make_unique<MlaAttention>(args); }

}  // namespace surefoot::SUREFOOT_ISA
