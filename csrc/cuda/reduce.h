// Two sums for each channel, in a fixed order and with no atomics.
//
// Threads add up packs in Real, and are combined in double. Where a channel is split among blocks, they leave
// partial sums for a second kernel. What is summed comes from a `Sum` class:
//   Dtype, kPacks               the element type, and how many packs a thread loads before it uses one
//   Input read(span)            loads a pack
//   Tally<width>(sum, map, at)  a thread's running sums: one for each lane of the pack at `at`, or one for
//   all
//     add(sum, input, span, lanes)   adds the lanes whose bits are set
//     Array<Pair, width> result(sum, map, at)
//   finish(channel, pair)       takes a channel's total
#pragma once

#include "reduce_plan.h"

extern __shared__ double2 shared_memory[];

namespace safe_ops::cuda {

using Pair = double2;

SAFE_OPS_DEVICE void accumulate(Pair& total, const Pair& part) {
  total.x += part.x;
  total.y += part.y;
}

constexpr size_t kTeamSharedBytes = kReduceThreads / kWarp * sizeof(Pair);

SAFE_OPS_DEVICE int rank_in_team(int team) {
  return threadIdx.x & (team - 1);
}

SAFE_OPS_DEVICE int64_t team_in_grid(int team) {
  return thread_in_grid() >> (__ffs(team) - 1);
}

// The team's total, in its first thread. The whole block must call this, and only once.
SAFE_OPS_DEVICE Pair team_total(Pair pair, int team) {
  for (int distance = 1; distance < team && distance < kWarp; distance *= 2) {
    accumulate(pair, {__shfl_xor_sync(kWholeWarp, pair.x, distance), __shfl_xor_sync(kWholeWarp, pair.y, distance)});
  }
  if (team <= kWarp) return pair;
  const int warp = threadIdx.x / kWarp;
  if (threadIdx.x % kWarp == 0) shared_memory[warp] = pair;
  __syncthreads();  // every warp's total is written
  if (rank_in_team(team) == 0) {
    for (int other = 1; other < team / kWarp; ++other) accumulate(pair, shared_memory[warp + other]);
  }
  return pair;
}

// With no `partials` the pair is a channel's total, and `index` is the channel.
template <class Sum>
SAFE_OPS_DEVICE void deliver(const Sum& sum, Pair* partials, int64_t index, const Pair& pair) {
  if (partials) {
    partials[index] = pair;
  } else {
    sum.finish(index, pair);
  }
}

// A pack, and the lanes of it that count.
struct Visit {
  Span span;
  unsigned lanes;
};

// Adds up the first `steps` packs that next() gives.
template <class Sum, class Tally, class Next>
SAFE_OPS_DEVICE void add_packs(const Sum& sum, Tally& tally, int steps, Next next) {
#pragma unroll 1
  for (int step = 0; step < steps; step += Sum::kPacks) {
    Array<Visit, Sum::kPacks> visits;
    Array<typename Sum::Input, Sum::kPacks> inputs;
#pragma unroll
    for (int p = 0; p < Sum::kPacks; ++p) {
      visits[p] = next();
      if (step + p >= steps) visits[p].span.count = 0, visits[p].lanes = 0;
      inputs[p] = sum.read(visits[p].span);
    }
#pragma unroll
    for (int p = 0; p < Sum::kPacks; ++p) {
      if (visits[p].lanes) tally.add(sum, inputs[p], visits[p].span, visits[p].lanes);
    }
  }
}

template <class Sum, class D = typename Sum::Dtype>
__global__ void __launch_bounds__(kReduceThreads)
    plane_sums_kernel(const __grid_constant__ Sum sum, const __grid_constant__ PlanePlan<D> plan, Pair* partials) {
  const Shape& shape = plan.shape;
  const int64_t numel = shape.numel(), period = shape.channels * shape.inner, slots = plan.slots.divisor();
  const int64_t index = team_in_grid(plan.team);
  const auto [slice, channel] = plan.map.channels.divide(index);
  const int rank = rank_in_team(plan.team);

  // This thread takes every team-th of the channel's packs in [first, end).
  const int64_t begin = slice * plan.slice_packs, first = begin + rank;
  const int64_t end = min(begin + plan.slice_packs, shape.outer * slots);
  const int steps = first < end ? int(end - first + plan.team - 1) / plan.team : 0;
  const Divider::Result origin = plan.slots.divide(first), hop = plan.slots.divide(plan.team);
  const int64_t channel_start = channel * shape.inner;
  int64_t plane_start = origin.quotient * period + channel_start, slot = origin.remainder;

  typename Sum::template Tally<1> tally(sum, plan.map, channel_start);
  add_packs(sum, tally, steps, [&] {
    const int lead = int(plane_start & (D::kLanes - 1));  // lanes of the plane's first pack that precede it
    const int64_t offset = slot * D::kLanes - lead;
    const unsigned lanes = first_lanes(clamp_to_lanes<D>(shape.inner - offset)) & ~first_lanes(slot ? 0 : lead);
    const Visit visit = {span_at<D>(plane_start + offset, numel), lanes};
    plane_start += hop.quotient * period, slot += hop.remainder;
    if (slot >= slots) plane_start += period, slot -= slots;
    return visit;
  });

  const Pair total = team_total(tally.result(sum, plan.map, channel_start)[0], plan.team);
  if (rank == 0 && slice < plan.slices) deliver(sum, partials, index, total);
}

template <class Sum, class D = typename Sum::Dtype>
__global__ void __launch_bounds__(kReduceThreads)
    column_sums_kernel(const __grid_constant__ Sum sum, const __grid_constant__ ColumnPlan<D> plan, Pair* partials) {
  const int64_t numel = plan.shape.numel();
  const int64_t slice = blockIdx.x / unsigned(plan.tiles), tile = blockIdx.x % unsigned(plan.tiles);
  const int down = int(threadIdx.x) / plan.tile_packs, across = int(threadIdx.x) % plan.tile_packs;
  const int64_t column = (tile * plan.tile_packs + across) * D::kLanes;
  const bool in_row = column < plan.width;

  if (in_row && down < plan.tile_rows) {
    int64_t at = (slice * plan.steps * plan.tile_rows + down) * plan.width + column;
    typename Sum::template Tally<D::kLanes> tally(sum, plan.map, column);
    add_packs(sum, tally, int(plan.steps), [&] {
      const Span span = span_at<D>(at, numel);
      at += plan.tile_rows * plan.width;
      return Visit{span, first_lanes(span.count)};
    });
    const auto pairs = tally.result(sum, plan.map, column);
#pragma unroll
    for (int i = 0; i < D::kLanes; ++i) shared_memory[i * kReduceThreads + threadIdx.x] = pairs[i];
  }
  __syncthreads();  // every thread's sums are written

  // The same threads are now one to a column: `down` picks the lane.
  static_assert(ColumnPlan<D>::kWidestTile * D::kLanes <= kReduceThreads);
  if (in_row && down < D::kLanes) {
    const Pair* pairs = shared_memory + down * kReduceThreads + across;
    Pair total = {0, 0};
    for (int row = 0; row < plan.tile_rows; ++row) accumulate(total, pairs[row * plan.tile_packs]);
    deliver(sum, partials, slice * plan.width + column + down, total);
  }
}

// A team adds up one channel of `partials`, which is laid out as a tensor of the given shape.
template <class Sum>
__global__ void __launch_bounds__(kReduceThreads)
    finish_kernel(const __grid_constant__ Sum sum, const Pair* partials, Shape shape, Divider inner, int team) {
  const int64_t channel = team_in_grid(team);
  const int64_t count = channel < shape.channels ? shape.per_channel() : 0;
  Pair total = {0, 0};
#pragma unroll 4
  for (int64_t i = rank_in_team(team); i < count; i += team) {
    const auto [row, offset] = inner.divide(i);
    accumulate(total, partials[(row * shape.channels + channel) * shape.inner + offset]);
  }
  total = team_total(total, team);
  if (rank_in_team(team) == 0 && channel < shape.channels) sum.finish(channel, total);
}

template <class Sum>
void finish_channels(const Sum& sum, const Pair* partials, const Shape& shape, Workspace& workspace) {
  const int team = team_for(ceil_div(shape.per_channel(), 4));
  const Grid grid = {ceil_div(shape.channels * team, kReduceThreads), kReduceThreads, kTeamSharedBytes};
  launch("finish", finish_kernel<Sum>, grid, workspace, sum, partials, shape, Divider(shape.inner), team);
}

// Calls sum.finish for each channel, for a call that has nothing to add up.
template <class Sum>
void finish_without_sums(const Sum& sum, int64_t channels, Workspace& workspace) {
  finish_channels(sum, nullptr, {0, channels, 1}, workspace);
}

template <class Sum>
void reduce(const Sum& sum, Shape shape, Workspace& workspace) {
  using D = typename Sum::Dtype;
  const auto run = [&](const char* name, auto kernel, const auto& plan, size_t shared_bytes) {
    const Shape layout = plan.partials();
    Pair* partials = layout.per_channel() > 1 ? allocate<Pair>(workspace, layout.numel()) : nullptr;
    launch(name, kernel, {plan.blocks(), kReduceThreads, shared_bytes}, workspace, sum, plan, partials);
    if (partials) finish_channels(sum, partials, layout, workspace);
  };
  if (shape.channels == 1) shape = {1, 1, shape.numel()};
  if (has_long_planes<D>(shape)) {
    run("plane sums", plane_sums_kernel<Sum>, PlanePlan<D>(shape), kTeamSharedBytes);
  } else {
    run("column sums", column_sums_kernel<Sum>, ColumnPlan<D>(shape), D::kLanes * kReduceThreads * sizeof(Pair));
  }
}

}  // namespace safe_ops::cuda
