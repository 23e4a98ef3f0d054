// Reads rows of a packed table.
#pragma once

#include "gemm/packed_weight.h"
#include "ops/common/rowwise.h"

namespace surefoot::SUREFOOT_ISA {

template <class Element>
void embed_row(const EmbedArgs& args, int row) {
  const int token = checked("the token id", args.token_ids[row], args.table.outputs);
  args.table.read_row<Element>(token, args.out[row]);
}

inline KernelPtr make_embed(const EmbedArgs& args) {
  return with_weight_type(args.table, [&]<class Element>(Element) -> KernelPtr {
    return std::make_unique<Rowwise<EmbedArgs, embed_row<Element>>>(args, args.out.columns);
  });
}

}  // namespace surefoot::SUREFOOT_ISA
