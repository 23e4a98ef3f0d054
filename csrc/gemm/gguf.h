// The part of `pack` that reads GGUF's blocks.
#pragma once

#include "ops/gemm.h"
#include "runtime/kernel.h"

namespace surefoot::SUREFOOT_ISA {

KernelPtr make_gguf_pack(const PackArgs& args);

}  // namespace surefoot::SUREFOOT_ISA
