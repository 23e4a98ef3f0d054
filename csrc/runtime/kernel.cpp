#include "runtime/kernel.h"

#include <new>

namespace surefoot {

Kernel::~Kernel() = default;

void* Scratch::take_bytes(size_t bytes) {
  constexpr size_t kCacheLine = 64;
  if (taken_ == slabs_.size()) slabs_.emplace_back();
  Slab& slab = slabs_[taken_++];
  if (slab.bytes < bytes) {
    const size_t rounded = (bytes + kCacheLine - 1) / kCacheLine * kCacheLine;
    void* memory = std::aligned_alloc(kCacheLine, rounded);
    if (!memory) throw std::bad_alloc();
    slab.memory.reset(memory);
    slab.bytes = rounded;
  }
  return slab.memory.get();
}

}  // namespace surefoot
