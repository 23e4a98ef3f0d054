// The scalar kernels that move requests forward on the device, so that the host need not wait for a token.
#pragma once

#include "ops/input_batch.h"
#include "runtime/kernel.h"

namespace surefoot {

KernelPtr make_prepare_inputs(const PrepareInputsArgs& args);
KernelPtr make_accept(const AdvanceArgs& args, Matrix<int32_t> outcomes);
KernelPtr make_append_draft(const AdvanceArgs& args);
KernelPtr make_ngram(const NgramArgs& args);

}  // namespace surefoot
