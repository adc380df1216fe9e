// Two sums for each channel, in a fixed order and with no atomics.
//
// The threads of a block add up packs, and are combined, in Real: most GPUs do double 32 or 64 times more slowly. Only
// a block's result is widened. Where a channel is split among blocks, they leave those for a second kernel. What is
// summed comes from a `Sum` class:
//   Call                            the kernel's first argument
//   kBatch                          how many packs are loaded before any is used
//   Input read(call, span)          loads a pack
//   Tally<width>(call, map, at)     a thread's running sums: one for each lane of the pack at `at`, or one for all
//     add(call, input, visit, is_first)   adds a pack; `is_first` says that it is the first of its batch
//     settle()                            follows each batch of packs
//     Partial partial(s)                  one of the sums, which has merge()
//   Pair widen(call, channel, partial)    restates a sum so that those of a channel simply add
//   finish(call, channel, pair)     takes a channel's total
#pragma once

#include "channels.h"

namespace safe_ops::cuda {

SAFE_OPS_INLINE int rank_in_team(int team) {
  return threadIdx.x & (team - 1);
}

SAFE_OPS_INLINE Index divide_by_team(Index n, int team) {
  return n >> __popc(team - 1);
}

template <class T>
SAFE_OPS_INLINE T from_neighbour(const T& own, int distance) {
  constexpr int count = sizeof(T) / sizeof(uint32_t);
  auto words = bit_cast<Array<uint32_t, count>>(own);
#pragma unroll
  for (int i = 0; i < count; ++i) words[i] = __shfl_xor_sync(kWholeWarp, words[i], distance);
  return bit_cast<T>(words);
}

// The team's total, in its first thread. The whole block must call this, with a barrier before it does so again.
template <class Partial>
SAFE_OPS_INLINE Partial team_total(Partial partial, int team) {
  __shared__ Partial warps[kReduceThreads / kWarp];
#pragma unroll 1
  for (int distance = 1; distance < min(team, kWarp); distance *= 2) partial.merge(from_neighbour(partial, distance));
  if (team <= kWarp) return partial;
  const int warp = threadIdx.x / kWarp;
  if (threadIdx.x % kWarp == 0) warps[warp] = partial;
  __syncthreads();  // every warp's total is written
  if (rank_in_team(team) == 0) {
#pragma unroll 1
    for (int other = 1; other < team / kWarp; ++other) partial.merge(warps[warp + other]);
  }
  return partial;
}

// A pack, and the lanes of it that count.
struct Visit {
  Span span;
  unsigned lanes;
};

template <class Sum, class PlanType>
struct Reduction {
  using Call = typename Sum::Call;
  using Plan = PlanType;
  using Partial = typename Sum::Partial;
  static constexpr int kThreads = kReduceThreads;

  // Adds up the first `steps` packs that next() gives.
  template <class Tally, class Next>
  SAFE_OPS_INLINE static void add_packs(const Call& call, Tally& tally, int steps, Next next) {
#pragma unroll 1
    for (int left = steps; left > 0; left -= Sum::kBatch) {
      Array<Visit, Sum::kBatch> visits;
      Array<typename Sum::Input, Sum::kBatch> inputs;
#pragma unroll
      for (int p = 0; p < Sum::kBatch; ++p) {
        visits[p] = next();
        inputs[p] = Sum::read(call, visits[p].span);
      }
#pragma unroll
      for (int p = 0; p < Sum::kBatch; ++p) {
        if (p == 0 || p < left) tally.add(call, inputs[p], visits[p], p == 0);
      }
      tally.settle();
    }
  }

  SAFE_OPS_INLINE static void deliver(const Call& call, const Plan& plan, Index place, Index channel,
                                      const Partial& sum) {
    const Pair pair = Sum::widen(call, channel, sum);
    if (plan.partials) {
      plan.partials[place] = pair;
    } else {
      Sum::finish(call, channel, pair);
    }
  }
};

template <class Sum, class Base = Reduction<Sum, PlanePlan>>
struct PlaneSums : Base {
  SAFE_OPS_INLINE static void run(const typename Sum::Call& call, const PlanePlan& plan) {
    const Index inner = Index(plan.shape.inner), period = Index(plan.shape.channels) * inner;
    const Index numel = Index(plan.shape.outer) * period, slots = Index(plan.slots.divisor);
    const Index place = divide_by_team(thread_in_grid(), plan.team);
    const auto [slice, channel] = divide(place, plan.map.channels);
    const int rank = rank_in_team(plan.team);

    // This thread takes every team-th of the channel's packs in [first, end).
    const Index begin = slice * Index(plan.slice_packs), first = begin + rank;
    const Index end = min(begin + Index(plan.slice_packs), Index(plan.shape.outer) * slots);
    const int steps = first < end ? int(divide_by_team(end - first + plan.team - 1, plan.team)) : 0;
    const Division origin = divide(first, plan.slots), hop = divide(plan.team, plan.slots);
    Index plane_start = origin.quotient * period + channel * inner, slot = origin.remainder;

    typename Sum::template Tally<1> tally(call, plan.map, channel * inner);
    Base::add_packs(call, tally, steps, [&] {
      const int lead = kPlanes ? 0 : int(plane_start % kLanes);  // lanes of the plane's first pack that precede it
      const int count = kPlanes ? kLanes : lanes_before(lead + inner, slot * kLanes);
      const Visit visit = {span_at(plane_start - lead + slot * kLanes, numel),
                           first_lanes(count) & ~first_lanes(slot ? 0 : lead)};
      plane_start += hop.quotient * period;
      slot += hop.remainder;
      if (slot >= slots) {
        plane_start += period;
        slot -= slots;
      }
      return visit;
    });

    const auto total = team_total(tally.partial(0), plan.team);
    if (rank == 0 && slice < Index(plan.slices)) Base::deliver(call, plan, place, channel, total);
  }
};

template <class Sum, class Base = Reduction<Sum, ColumnPlan>>
struct ColumnSums : Base {
  SAFE_OPS_INLINE static void run(const typename Sum::Call& call, const ColumnPlan& plan) {
    __shared__ typename Sum::Partial partials[kLanes][kReduceThreads];
    const Index width = Index(plan.width), tile_packs = Index(plan.tile_packs.divisor), tile_rows = plan.tile_rows;
    const auto [slice, tile] = divide(blockIdx.x, plan.tiles);
    const auto [down, across] = divide(threadIdx.x, plan.tile_packs);
    const Index column = (tile * tile_packs + across) * kLanes;
    const bool in_row = column < width;

    if (in_row && down < tile_rows) {
      const Index row = slice * plan.steps * tile_rows + down;
      const Index rows_left = Index(plan.rows) - min(row, Index(plan.rows));
      const int steps = (int(min(rows_left, plan.steps * tile_rows)) + plan.tile_rows - 1) / plan.tile_rows;
      Index at = row * width + column;
      typename Sum::template Tally<kLanes> tally(call, plan.map, column);
      // The last row may be short, unless every row is one period of the channels.
      constexpr bool rows_are_whole = kColumns || (kPlanes && !kGeneral);
      Base::add_packs(call, tally, steps, [&] {
        const Span span = span_at(at, Index(plan.numel));
        at += tile_rows * width;
        return Visit{span, first_lanes(rows_are_whole ? kLanes : span.count)};
      });
#pragma unroll
      for (int i = 0; i < kLanes; ++i) partials[i][threadIdx.x] = tally.partial(i);
    }
    __syncthreads();  // every thread's sums are written

    // The same threads are now one to a column: `down` picks the lane.
    if (in_row && down < kLanes) {
      auto total = partials[down][across];
#pragma unroll 1
      for (Index row = 1; row < tile_rows; ++row) total.merge(partials[down][row * tile_packs + across]);
      Base::deliver(call, plan, slice * width + column + down, ChannelCursor(plan.map, column + down).channel, total);
    }
  }
};

template <class Sum>
struct FinishSums : Reduction<Sum, FinishPlan> {
  SAFE_OPS_INLINE static void run(const typename Sum::Call& call, const FinishPlan& plan) {
    const Shape& shape = plan.shape;
    const int64_t channel = (int64_t(blockIdx.x) * blockDim.x + threadIdx.x) >> __popc(plan.team - 1);
    const Index count = channel < shape.channels ? Index(shape.per_channel()) : 0;
    Pair total = {0, 0};
#pragma unroll 4
    for (Index i = rank_in_team(plan.team); i < count; i += plan.team) {
      const auto [row, offset] = divide(i, plan.inner);
      total.merge(plan.partials[(row * shape.channels + channel) * shape.inner + offset]);
    }
    total = team_total(total, plan.team);
    if (rank_in_team(plan.team) == 0 && channel < shape.channels) Sum::finish(call, channel, total);
  }
};

}  // namespace safe_ops::cuda
