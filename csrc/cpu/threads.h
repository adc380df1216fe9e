// PyTorch's intra-op thread pool, behind an interface that keeps its headers out of the kernels.
#pragma once

#include <cstdint>

namespace safe_ops::cpu {

int thread_count();

using Task = void (*)(const void* context, int64_t begin, int64_t end, int thread);

// Splits [0, count) into one range a thread. `thread` is below thread_count().
void run_parallel(int64_t count, Task task, const void* context);

}  // namespace safe_ops::cpu
