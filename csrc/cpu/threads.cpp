#include "threads.h"

#include <ATen/Parallel.h>

namespace safe_ops::cpu {

int thread_count() {
  return at::in_parallel_region() ? 1 : at::get_num_threads();
}

void run_parallel(int64_t count, Task task, const void* context) {
  at::parallel_for(0, count, 1, [&](int64_t begin, int64_t end) { task(context, begin, end, at::get_thread_num()); });
}

}  // namespace safe_ops::cpu
