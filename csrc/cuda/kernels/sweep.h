// A thread's share of an element-wise kernel. See SweepPlan.
#pragma once

#include "pack.h"

namespace safe_ops::cuda {

template <class CallType>
struct Sweep {
  using Call = CallType;
  using Plan = SweepPlan;
  using Spans = Array<Span, kPacksInFlight>;
  static constexpr int kThreads = kSweepThreads;

  // This thread's packs. Those beyond the tensor are empty, and come last.
  SAFE_OPS_INLINE static Spans spans_of(const Plan& plan) {
    const auto [group, column] = divide(thread_in_grid(), plan.stride);
    const Index step = Index(plan.stride.divisor) * kLanes, first = group * kPacksInFlight * step + column * kLanes;
    Spans spans;
#pragma unroll
    for (int p = 0; p < kPacksInFlight; ++p) spans[p] = span_at(first + p * step, Index(plan.numel));
    return spans;
  }

  SAFE_OPS_INLINE static bool needs_constants(int p) { return p == 0 || !kTraits.has(Trait::SameChannels); }
};

}  // namespace safe_ops::cuda
