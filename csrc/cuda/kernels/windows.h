// Backend::code_windows. A thread takes kPacksInFlight indices, a block's width apart.
#pragma once

#include "variant.h"

namespace safe_ops::cuda {

struct CodeWindows {
  using Call = WindowCodes;
  using Plan = WindowPlan;
  static constexpr int kThreads = kReduceThreads;

  SAFE_OPS_INLINE static void run(const WindowCodes& call, const WindowPlan& plan) {
    const Index first = Index(blockIdx.x) * kThreads * kPacksInFlight + threadIdx.x, last = plan.numel - 1;
    Array<int, kPacksInFlight> given;
#pragma unroll
    for (int p = 0; p < kPacksInFlight; ++p) {
      const Index at = min(first + p * kThreads, last);
      given[p] = call.encodes ? int(call.indices[at]) : call.codes[at];
    }
#pragma unroll
    for (int p = 0; p < kPacksInFlight; ++p) {
      const Index at = first + p * kThreads;
      if (at > last) return;
      const auto [row, w] = divide(divide(at, plan.inner).quotient, plan.width);
      const auto [sheet, h] = divide(row, plan.height);
      const int corner = call.corner_of_row(divide(sheet, plan.depth).remainder, h) + call.width.start(w);
      if (call.encodes) {
        call.codes[at] = call.encode(given[p], corner);
      } else {
        call.indices[at] = call.decode(given[p], corner);
      }
    }
  }
};

}  // namespace safe_ops::cuda
