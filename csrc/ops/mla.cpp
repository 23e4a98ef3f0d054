// Attention in which all heads share one cached entry for each token, whose first part is also the value.
// A task is one token and up to 16 heads. Its pages are fixed by absolute position.
#include "ops/mla.h"

#include <vector>

#include "ops/common/mqa.h"
#include "ops/makers.h"

namespace surefoot::SUREFOOT_ISA {
namespace {

class MlaAttention final : public Kernel {
 public:
  explicit MlaAttention(const MlaAttentionArgs& args) : args_(args), head_groups_(ceil_div(args.out.count, kLanes)) {}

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
    const Range heads = share(args_.out.count, head_groups_, task % head_groups_);
    const float* queries = pack_queries({args_.absorbed, args_.rotated}, token, heads, args_.scale, scratch);
    OnlineSoftmax attention(queries, heads.size(), args_.out.columns, nullptr, scratch);
    KeyPage page(args_.cache.width, scratch);
    for (int first = 0; first <= position; first += kPageKeys) {
      with_element_type(args_.cache.dtype,
                        [&]<class Element>(Element) { fill<Element>(page, blocks, first, position + 1); });
      attention.attend(page);
    }
    attention.write_out(args_.out, token, heads.begin);
  }

 private:
  template <class Element>
  void fill(KeyPage& page, const int32_t* blocks, int first, int keys) const {
    const LatentCache& cache = args_.cache;
    const auto entry = [&](int key) {
      return cache.entry<Element>(blocks[key / cache.block_size], key % cache.block_size);
    };
    const Element* entries = entry(first);
    page.fill(std::min(kPageKeys, keys - first), [&](int index) { return entries + index * cache.stride(); });
    page.expect(first + kPageKeys < keys ? entry(first + kPageKeys) : entries);
  }

  const MlaAttentionArgs args_;
  const int head_groups_;
  std::vector<int> request_of_;
};

}  // namespace

KernelPtr make_mla_attention(const MlaAttentionArgs& args) { return std::make_unique<MlaAttention>(args); }

}  // namespace surefoot::SUREFOOT_ISA
