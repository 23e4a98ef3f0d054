// The scalar kernels that lay out a block drafter's pass and put its drafts into the request table.
#pragma once

#include "ops/spec_decode.h"
#include "runtime/kernel.h"

namespace surefoot {

KernelPtr make_prepare_draft_blocks(const PrepareDraftBlocksArgs& args);
KernelPtr make_extend_drafts(const ExtendDraftsArgs& args);
KernelPtr make_share_drafts(const ShareDraftsArgs& args);

}  // namespace surefoot
