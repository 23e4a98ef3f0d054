#include <cmath>

#include "ops/blocks.h"
#include "ops/common/top_k.h"

namespace surefoot {
namespace {

class PrepareDraftBlocks final : public Kernel {
 public:
  explicit PrepareDraftBlocks(const PrepareDraftBlocksArgs& args)
      : args_(args), requests_(args_.requests), step_(args_.step) {}

  void run(int, Scratch&) const override {
    int blocks = 0;
    step_.query_starts[0] = 0;
    for (int entry = 0; entry < step_.request_rows.size; ++entry) {
      if (step_.request_rows[entry] >= 0) blocks += lay_out(entry, blocks);
      step_.query_starts[entry + 1] = blocks * args_.draft_block;
    }
    step_.pad_after(blocks * args_.draft_block);
    for (int slab = 0; slab < args_.live_blocks.size; ++slab) {
      args_.live_blocks[slab] = std::clamp(blocks - slab * args_.slab_blocks, 0, args_.slab_blocks);
      args_.live_drafts[slab] = args_.live_blocks[slab] * args_.num_drafts;
    }
  }

 private:
  // False if the request gets no block. A shorter one would change the drafts of a drafter that is not causal.
  bool lay_out(int entry, int block) const {
    const int row = requests_.row(step_.request_rows[entry]);
    const int anchor = requests_.num_tokens[row] - 1;
    requests_.num_drafts[row] = 0;
    std::fill_n(requests_.survival[row], requests_.survival.columns, 0.0f);
    const bool wants_drafts = anchor + 2 < requests_.max_len[row];
    if (!wants_drafts || anchor + args_.draft_block > step_.slot_limits[entry]) return false;
    const int first = block * args_.draft_block;
    for (int i = 0; i < args_.draft_block; ++i) {
      step_.token_ids[first + i] = i == 0 ? requests_.token(row, anchor) : args_.mask_token;
      step_.positions[first + i] = anchor + i;
      step_.slots[first + i] = requests_.slot(row, anchor + i, args_.block_size);
    }
    for (int i = 0; i < args_.num_drafts; ++i) {
      args_.draft_rows[block * args_.num_drafts + i] = first + args_.draft_block - args_.num_drafts + i;
    }
    args_.cursors.request_rows[block] = row;
    args_.cursors.positions[block] = anchor + 1;
    args_.cursors.previous[block] = step_.token_ids[first];
    return true;
  }

  const PrepareDraftBlocksArgs args_;
  const RequestTable& requests_;
  const InputBatch& step_;
};

class ExtendDrafts final : public Kernel {
 public:
  explicit ExtendDrafts(const ExtendDraftsArgs& args) : args_(args) {}

  void run(int, Scratch&) const override {
    const RequestTable& requests = args_.requests;
    for (int block = 0, live = args_.live.read(); block < live; ++block) {
      const int row = requests.row(args_.cursors.request_rows[block]);
      int32_t& position = args_.cursors.positions[block];
      // The target samples a request's last token itself, and never verifies a draft of it.
      if (args_.sampled[block] == kNoToken || position + 1 >= requests.max_len[row]) continue;
      requests.token(row, position++) = args_.cursors.previous[block] = args_.sampled[block];
      const int draft = checked("the draft", requests.num_drafts[row]++, requests.survival.columns);
      const float odds_against = args_.confidence_logits.data ? std::exp(-args_.confidence_logits[block]) : 0;
      const float survival = (draft == 0 ? 1 : requests.survival[row][draft - 1]) / (1 + odds_against);
      requests.survival[row][draft] = std::isnan(survival) ? 0 : survival;
    }
  }

 private:
  const ExtendDraftsArgs args_;
};

class ShareDrafts final : public Kernel {
 public:
  explicit ShareDrafts(const ShareDraftsArgs& args) : args_(args) {}

  // Survival never rises along a request and ties go to the earlier draft, so what a request keeps is a prefix.
  void run(int, Scratch& scratch) const override {
    const RequestTable& requests = args_.requests;
    const int width = requests.survival.columns;
    Candidate* drafts = scratch.take<Candidate>(args_.request_rows.size * width);
    int count = 0;
    for (int entry = 0; entry < args_.request_rows.size; ++entry) {
      if (args_.request_rows[entry] < 0) continue;
      const int row = requests.row(args_.request_rows[entry]);
      const int made = checked("the number of drafts", requests.num_drafts[row], width + 1);
      for (int i = 0; i < made; ++i) drafts[count++] = {requests.survival[row][i], entry * width + i};
    }
    const int kept = std::clamp(*args_.budget, 0, count);
    std::nth_element(drafts, drafts + kept, drafts + count);
    for (int i = kept; i < count; ++i) --requests.num_drafts[args_.request_rows[drafts[i].token / width]];
  }

 private:
  const ShareDraftsArgs args_;
};

}  // namespace

KernelPtr make_prepare_draft_blocks(const PrepareDraftBlocksArgs& args) {
  return std::make_unique<PrepareDraftBlocks>(args);
}

KernelPtr make_extend_drafts(const ExtendDraftsArgs& args) { return std::make_unique<ExtendDrafts>(args); }

KernelPtr make_share_drafts(const ShareDraftsArgs& args) { return std::make_unique<ShareDrafts>(args); }

}  // namespace surefoot
