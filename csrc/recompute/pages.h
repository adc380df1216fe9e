// Makes the process give back the memory that a budget on the CPU drops.
//
// glibc's malloc serves blocks of up to 32 MiB from its heap, and seldom reuses the hole that an aligned one leaves. A
// step that drops and rebuilds tensors would then stay within its budget by PyTorch's count, and be as large as ever
// by the system's. Blocks that are mapped one by one leave no holes, and huge pages spare them most of their faults.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#ifdef __GLIBC__
#include <malloc.h>
#include <sys/mman.h>
#endif

namespace safe_ops::recompute::pages {

#ifdef __GLIBC__
inline std::atomic<bool> are_mapped{false};

// It lasts for good, since malloc has no way back to its own choice. MALLOC_MMAP_MAX_=0 overrides it.
inline void map_large_blocks() {
  if (!are_mapped.exchange(true)) mallopt(M_MMAP_THRESHOLD, 1 << 20);
}

inline void after_allocating(void* memory, size_t bytes) {
  if (!are_mapped.load(std::memory_order_relaxed)) return;
  constexpr uintptr_t kHuge = 2 << 20;
  const uintptr_t from = (uintptr_t(memory) + kHuge - 1) & -kHuge, to = (uintptr_t(memory) + bytes) & -kHuge;
  if (from < to) madvise(reinterpret_cast<void*>(from), to - from, MADV_HUGEPAGE);
}
#else
inline void map_large_blocks() {}
inline void after_allocating(void*, size_t) {}
#endif

}  // namespace safe_ops::recompute::pages
