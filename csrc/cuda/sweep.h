// How an element-wise kernel shares a tensor among its threads.
//
// Neighbouring threads take neighbouring packs. Each takes kSweepPacks of them, `stride` packs apart, and
// loads them all before it uses one: it takes that many bytes in flight to cover the latency of DRAM.
#pragma once

#include <algorithm>
#include <numeric>

#include "channels.h"

namespace safe_ops::cuda {

constexpr int kSweepThreads = 128;
constexpr int kSweepPacks = 4;

template <class D>
struct Sweep {
  int64_t numel;
  Divider stride;
  bool same_channels;  // lane by lane in all of a thread's packs, so that it loads its constants once
  ChannelMap map;

  static Sweep plan(const Shape& shape, bool has_constants) {
    const int64_t numel = shape.numel();
    if (has_constants) {
      // A multiple of the channels' period and of a cache line, which keeps each byte of a mask within a
      // warp.
      const int64_t unit = std::lcm(shape.channels * shape.inner, int64_t(8 * D::kLanes)) / D::kLanes;
      const int64_t stride = ceil_div(kSweepThreads, unit) * unit;
      if (stride * kSweepPacks * D::kLanes <= numel) return {numel, Divider(stride), true, ChannelMap(shape)};
    }
    return {numel, Divider(kSweepThreads), false, ChannelMap(shape)};
  }

  Grid grid() const {
    const int64_t packs = ceil_div(numel, D::kLanes), group = stride.divisor() * kSweepPacks;
    const int64_t threads = packs / group * stride.divisor() + std::min(packs % group, stride.divisor());
    return {ceil_div(threads, kSweepThreads), kSweepThreads};
  }

  // This thread's packs. Those beyond the tensor are empty, and come last.
  SAFE_OPS_DEVICE Array<Span, kSweepPacks> spans() const {
    const auto [group, column] = stride.divide(thread_in_grid());
    const int64_t step = stride.divisor() * D::kLanes, first = group * kSweepPacks * step + column * D::kLanes;
    Array<Span, kSweepPacks> spans;
#pragma unroll
    for (int p = 0; p < kSweepPacks; ++p) spans[p] = span_at<D>(first + p * step, numel);
    return spans;
  }

  SAFE_OPS_DEVICE bool needs_constants(int p) const { return p == 0 || !same_channels; }
};

}  // namespace safe_ops::cuda
