// PyTorch's intra-op thread pool, behind an interface that keeps its headers out of the kernels.
#pragma once

#include <cstdint>

namespace safe_ops::cpu {

int thread_count();

using Task = void (*)(const void* context, int64_t begin, int64_t end, int thread);

// Covers [0, count) with calls of `task`, whose `thread` is below thread_count(). Each thread works through a share
// of its own, which the last call may have left in its cache, and then helps its neighbours with theirs: cores
// differ in speed, by design or because they are shared.
void run_parallel(int64_t count, Task task, const void* context);

}  // namespace safe_ops::cpu
