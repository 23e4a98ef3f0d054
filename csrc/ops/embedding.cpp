#include "ops/embedding.h"

#include "gemm/formats.h"
#include "ops/common/rowwise.h"

namespace surefoot::SUREFOOT_ISA {
namespace {

void embed_row(const EmbedArgs& args, int row) {
  const int token = checked("the token id", args.token_ids[row], args.table.outputs);
  read_row(args.table, token, args.out[row]);
}

void gather_row(const GatherArgs& args, int row) {
  std::copy_n(args.source.at("the gathered row", args.indices[row]), args.out.columns, args.out[row]);
}

void store_mm_embeddings(const StoreMmEmbeddingsArgs& args) {
  for (int row = 0; row < args.slots.size; ++row) {
    if (args.slots[row] >= 0) args.cache.write(args.slots[row], args.embeddings[row]);
  }
}

void merge_mm_embeddings(const MergeMmEmbeddingsArgs& args) {
  for (int entry = 0, entries = args.step.live_entries(); entry < entries; ++entry) {
    const Sequence sequence = args.step.at(entry, args.mm_ends.size);
    for (int token = sequence.tokens.begin; token < sequence.tokens.end; ++token) {
      if (args.step.positions[token] >= args.mm_ends[sequence.row]) break;
      if (args.token_ids[token] == args.placeholder) args.cache.read(args.slots[token], args.out[token], args.add);
    }
  }
}

}  // namespace

KernelPtr make_embed(const EmbedArgs& args) { return rowwise<embed_row>(args, args.out.columns); }

KernelPtr make_gather(const GatherArgs& args) { return rowwise<gather_row>(args, args.out.columns); }

KernelPtr make_store_mm_embeddings(const StoreMmEmbeddingsArgs& args) { return single_task<store_mm_embeddings>(args); }

KernelPtr make_merge_mm_embeddings(const MergeMmEmbeddingsArgs& args) { return single_task<merge_mm_embeddings>(args); }

}  // namespace surefoot::SUREFOOT_ISA
