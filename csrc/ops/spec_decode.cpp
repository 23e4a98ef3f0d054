#include "ops/spec_decode.h"

#include <cmath>

#include "gemm/formats.h"
#include "ops/common/rowwise.h"
#include "ops/common/top_k.h"
#include "simd/elementary.h"

namespace surefoot::SUREFOOT_ISA {
namespace {

void append_draft(const AppendDraftArgs& args) {
  const RequestTable& requests = args.requests;
  args.step.advance(requests, [&](int, int row, Range logits) {
    const int token = logits.size() > 0 ? args.sampled.at("the logit row", logits.begin) : kNoToken;
    if (token != kNoToken) requests.token(row, requests.num_tokens[row] + requests.num_drafts[row]++) = token;
  });
}

// Rows before the block's first count as zero, so nothing carries over between requests.
void draft_block_conv_row(const DraftBlockConvArgs& args, int row) {
  const int groups = args.dynamic.columns / args.base.rows;
  const int group_size = args.out.columns / groups;
  const int reach = std::min(args.base.rows, row % args.draft_block + 1);
  for (int group = 0; group < groups; ++group) {
    const int end = (group + 1) * group_size;
    for (int i = group * group_size; i < end; i += kLanes) {
      Vec sum = splat(0);
      for (int back = 0; back < reach; ++back) {
        const Vec weight = load(args.base[back] + i, end - i) + splat(args.dynamic[row][back * groups + group]);
        sum = fma(weight, load(args.input[row - back] + i, end - i), sum);
      }
      store(args.out[row] + i, sum, end - i);
    }
  }
}

void scatter_columns_row(const ScatterColumnsArgs& args, int row) {
  std::fill_n(args.out[row], args.out.columns, kExcluded);
  for (int i = 0; i < args.places.size; ++i) {
    args.out[row][checked("the column", args.places[i], args.out.columns)] = args.inputs[row][i];
  }
}

class SelectCandidates final : public Kernel {
 public:
  explicit SelectCandidates(const SelectCandidatesArgs& args) : args_(args) {}

  int plan(int) override { return args_.live.read(); }

  void run(int row, Scratch& scratch) const override {
    const int width = args_.projected.columns;
    const int previous = checked("the token id", args_.previous[row], args_.predecessors.outputs);
    float* query = scratch.take<float>(width);
    float* successor = scratch.take<float>(width);
    read_row(args_.predecessors, previous, query);
    for (int i = 0; i < width; ++i) query[i] *= args_.projected[row][i];
    float* logits = args_.logits[row];
    const std::span<Candidate> candidates = find_top_k(logits, args_.logits.columns, args_.top_k, scratch);
    std::fill_n(logits, args_.logits.columns, kExcluded);
    for (const Candidate& candidate : candidates) {
      float pair_score = 0;
      read_row(args_.successors, candidate.index, successor);
      for (int i = 0; i < width; ++i) pair_score += query[i] * successor[i];
      logits[candidate.index] = candidate.score + pair_score;
    }
  }

 private:
  const SelectCandidatesArgs args_;
};

class PrepareChain final : public Kernel {
 public:
  explicit PrepareChain(const PrepareChainArgs& args) : args_(args), requests_(args_.requests), step_(args_.step) {}

  void run(int, Scratch&) const override {
    int tokens = 0;
    step_.query_starts[0] = step_.logit_starts[0] = 0;
    for (int entry = 0; entry < step_.request_rows.size; ++entry) {
      if (step_.request_rows[entry] >= 0) {
        const int row = requests_.row(step_.request_rows[entry]);
        tokens += args_.target ? lay_out_context(entry, row, tokens) : lay_out_draft(entry, row, tokens);
      }
      step_.query_starts[entry + 1] = tokens;
      step_.logit_starts[entry + 1] = args_.target ? 0 : tokens;
    }
    step_.pad_after(tokens);
    count_by_slab(step_.live_logits, args_.target ? 0 : tokens, args_.slab_rows);
  }

 private:
  // Both return the number of tokens that they placed.
  int lay_out_context(int entry, int row, int first) const {
    const InputBatch& target = *args_.target;
    const int source = target.query_starts[entry], computed = target.query_starts[entry + 1] - source;
    if (target.request_rows[entry] != row || computed <= 0 || step_.computed[row] >= target.computed[row]) return 0;
    const int begin = target.positions.at("the target's token", source);
    const int count = std::min(computed, target.computed[row] - begin);
    if (count <= 0) return 0;
    for (int i = 0; i < count; ++i) place(first + i, row, begin + i, source + i);
    step_.computed[row] = begin + count;
    args_.next_positions[row] = begin + count - 1;
    return count;
  }

  int lay_out_draft(int entry, int row, int token) const {
    const int position = args_.next_positions[row], known = requests_.num_tokens[row] + requests_.num_drafts[row];
    if (position != known - 2 || known + 1 >= requests_.max_len[row] || position >= step_.slot_limits[entry]) return 0;
    place(token, row, position, args_.state_rows[row]);
    step_.logit_tokens[checked("the step's logit row", token, step_.logit_tokens.size)] = token;
    step_.logit_requests[token] = row;
    step_.logit_positions[token] = known;
    return 1;
  }

  void place(int token, int row, int position, int source) const {
    checked("the step's token", token, step_.token_ids.size);
    step_.slots[token] = requests_.slot(row, checked("the position", position, INT32_MAX), args_.block_size);
    step_.token_ids[token] = std::max(0, requests_.token(row, position + 1));  // A failed request ends in kNoToken.
    step_.positions[token] = position;
    args_.sources[token] = source;
    args_.state_rows[row] = token;
  }

  const PrepareChainArgs args_;
  const RequestTable& requests_;
  const InputBatch& step_;
};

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
    count_by_slab(args_.live_blocks, blocks, args_.slab_blocks);
    count_by_slab(args_.live_drafts, blocks * args_.num_drafts, args_.slab_blocks * args_.num_drafts);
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

void extend_drafts(const ExtendDraftsArgs& args) {
  const RequestTable& requests = args.requests;
  for (int block = 0, live = args.live.read(); block < live; ++block) {
    const int row = requests.row(args.cursors.request_rows[block]);
    int32_t& position = args.cursors.positions[block];
    // The target samples a request's last token itself, and never verifies a draft of it.
    if (args.sampled[block] == kNoToken || position + 1 >= requests.max_len[row]) continue;
    requests.token(row, position++) = args.cursors.previous[block] = args.sampled[block];
    const int draft = checked("the draft", requests.num_drafts[row]++, requests.survival.columns);
    const float doubt = args.confidence_logits.data ? -args.confidence_logits[block] : -INFINITY;
    const float odds_against = doubt > 88 ? INFINITY : exp(doubt);  // Ours stops there.
    const float survival = (draft == 0 ? 1 : requests.survival[row][draft - 1]) / (1 + odds_against);
    requests.survival[row][draft] = std::isnan(survival) ? 0 : survival;
  }
}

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
    for (int i = kept; i < count; ++i) --requests.num_drafts[args_.request_rows[drafts[i].index / width]];
  }

 private:
  const ShareDraftsArgs args_;
};

}  // namespace

KernelPtr make_append_draft(const AppendDraftArgs& args) { return single_task<append_draft>(args); }

KernelPtr make_draft_block_conv(const DraftBlockConvArgs& args) {
  return rowwise<draft_block_conv_row>(args, args.out.columns);
}

KernelPtr make_scatter_columns(const ScatterColumnsArgs& args) {
  return rowwise<scatter_columns_row>(args, args.out.columns);
}

KernelPtr make_select_candidates(const SelectCandidatesArgs& args) { return std::make_unique<SelectCandidates>(args); }

KernelPtr make_prepare_chain(const PrepareChainArgs& args) { return std::make_unique<PrepareChain>(args); }

KernelPtr make_prepare_draft_blocks(const PrepareDraftBlocksArgs& args) {
  return std::make_unique<PrepareDraftBlocks>(args);
}

KernelPtr make_extend_drafts(const ExtendDraftsArgs& args) { return single_task<extend_drafts>(args); }

KernelPtr make_share_drafts(const ShareDraftsArgs& args) { return std::make_unique<ShareDrafts>(args); }

}  // namespace surefoot::SUREFOOT_ISA
