// Drafts with no model: what followed a request's last tokens before, in its own text or in earlier replies.
#pragma once

#include "ops/input_batch.h"

namespace surefoot {

constexpr int kWays = 16;

struct ReplyCache {
  Column<int32_t> tokens, owners;
  Matrix<int32_t> index;  // [buckets][kWays]
};

enum LookupColumn { kMostDrafts, kLeastChance, kModelDrafts, kSpareAt, kLookupColumns };

struct LookupArgs {
  RequestTable requests;
  InputBatch step;
  ReplyCache cache;
  Column<int32_t> order;  // [kLookupColumns]
  int shortest;
  int longest;
  int spec_factor;
};

struct CacheReplyArgs {
  ReplyCache cache;
  Column<int32_t> tokens;
  int owner;
  int start;
};

}  // namespace surefoot
