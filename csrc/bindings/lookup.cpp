#include "bindings/operands.h"

namespace surefoot {
namespace {

constexpr int kLongestMatch = 1024;  // The votes must fit an int.
constexpr int kLargestSpecFactor = 1 << 20;

ReplyCache reply_cache(Operands& op, const Operand& cache) {
  const Fields fields{op, cache};
  ReplyCache views;
  fields.read(views.tokens, "reply_tokens", kAny);
  fields.read(views.owners, "reply_owners", views.tokens.size);
  fields.read(views.index, "reply_index", kAny, kWays);
  op.require(views.index.rows > 0, "reply_index", "must have a bucket");
  return views;
}

}  // namespace

LookupArgs bind_lookup(Operands& op) {
  const auto [requests, step, cache, order, shortest, longest, spec_factor] = op.arguments<7>();
  LookupArgs args;
  args.requests = request_table(op, requests);
  args.step = input_batch(op, step, args.requests);
  args.cache = reply_cache(op, cache);
  args.order = op.column<int32_t>("order", order, kLookupColumns);
  args.shortest = shortest.as_int();
  args.longest = longest.as_int();
  op.require(0 < args.shortest && args.shortest <= args.longest && args.longest <= kLongestMatch, "the lengths",
             "must be positive, in order and at most 1,024");
  args.spec_factor = spec_factor.as_int();
  op.require(0 <= args.spec_factor && args.spec_factor <= kLargestSpecFactor, "spec_factor", "is out of range");
  return args;
}

CacheReplyArgs bind_cache_reply(Operands& op) {
  const auto [cache, tokens, owner, start] = op.arguments<4>();
  const CacheReplyArgs args = {reply_cache(op, cache), op.column<int32_t>("tokens", tokens), owner.as_int(),
                               start.as_int()};
  op.require(args.owner >= 0, "owner", "must not be negative");
  op.require(0 <= args.start && args.start <= args.cache.tokens.size - args.tokens.size - 2, "the reply",
             "must lie within the cache");
  return args;
}

}  // namespace surefoot
