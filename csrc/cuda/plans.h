// How the work of a call is split among threads.
//
// A plan depends on the shape alone and not on the GPU, so the order of the additions, and with it every bit of the
// result, is always the same.
#pragma once

#include <algorithm>
#include <numeric>

#include "arguments.h"

namespace safe_ops::cuda {

constexpr int64_t kPackBytes = 16;   // the widest access
constexpr int64_t kLineBytes = 128;  // of the cache
constexpr int64_t kBusyGrid = 256;   // blocks: one or two for each multiprocessor of the largest GPUs
constexpr int64_t kFullGrid = 1024;  // several for each
constexpr int64_t kAmpleSteps = 32;  // packs for a thread to add up, which make combining the threads cheap
constexpr int64_t kMostSteps = 256;  // more would lose too much in Real
constexpr int64_t kWidestTile = 32;  // packs: a wider tile would leave more partial sums

template <class Plan>
struct Planned {
  Plan plan;
  int64_t blocks;
  Shape partials = {};  // how the partial sums of a reduction lie
};

inline int element_bytes(Dtype dtype) {
  return dtype == Dtype::Double ? 8 : dtype == Dtype::Float ? 4 : 2;
}

// The elements in a pack. Eight lanes with constants of their own would take 40 registers for those alone, so the
// 16-bit types then make do with half a pack.
inline int lanes_for(Dtype dtype, bool share_channel) {
  return std::min<int>(kPackBytes / element_bytes(dtype), share_channel ? 8 : 4);
}

// Whether a tensor of this size needs the general kernels, however it is aligned.
inline bool is_general_size(int64_t numel, int lanes) {
  // Up to here, an index fits in 31 bits even where the last block reaches beyond the tensor.
  constexpr int64_t kMostNarrowElements = int64_t(1) << 30;
  return numel % lanes || numel > kMostNarrowElements;
}

inline Divider divider(int64_t divisor) {
  int shift = 0;
  while ((uint64_t(1) << shift) < uint64_t(divisor)) ++shift;
  const __uint128_t excess = (uint64_t(1) << shift) - uint64_t(divisor);
  const uint64_t reciprocal = uint64_t((excess << 64) / uint64_t(divisor));
  return {divisor, reciprocal + 1, uint32_t(reciprocal >> 32) + 1, shift};
}

// Few positions get larger teams, so that the GPU is still busy.
inline Planned<LossPlan> plan_loss(const Shape& shape, int lanes) {
  const int64_t positions = shape.per_channel();
  const bool shares = shape.inner == 1 || positions < kBusyGrid * kReduceThreads;
  const int64_t steps = shares ? shape.channels / (shape.inner == 1 ? lanes : kAmpleSteps) : 0;
  int team = 1;
  while (team < kReduceThreads && team * kPacksInFlight < steps) team *= 2;
  return {{divider(shape.inner), team}, (positions * team - 1) / kReduceThreads + 1};
}

inline ChannelMap channel_map(const Shape& shape) {
  return {divider(shape.inner), divider(shape.channels)};
}

// A stride that gives all packs of a thread the same channels, or 0. It is a whole number of cache lines, which keeps
// each byte of a mask within a warp.
inline int64_t stride_for_same_channels(const Shape& shape, Dtype dtype, int lanes) {
  if (shape.inner % (kSweepThreads * kPacksInFlight * lanes) == 0) return kSweepThreads;
  const int64_t unit = std::lcm(shape.channels * shape.inner, kLineBytes / element_bytes(dtype)) / lanes;
  const int64_t stride = round_up(kSweepThreads, unit);
  return stride * kPacksInFlight * lanes <= shape.numel() ? stride : 0;
}

inline Planned<SweepPlan> plan_sweep(const Shape& shape, int lanes, int64_t stride) {
  const int64_t packs = ceil_div(shape.numel(), lanes), group = stride * kPacksInFlight;
  const int64_t threads = packs / group * stride + std::min(packs % group, stride);
  return {{shape.numel(), divider(stride), channel_map(shape)}, ceil_div(threads, kSweepThreads)};
}

// Packs for each thread of a reduction. A small tensor gives each thread fewer, to keep the chip busy.
inline int64_t steps_for(int64_t packs) {
  const auto to_launch = [&](int64_t blocks) {
    return round_up(ceil_div(packs, blocks * kReduceThreads), kPacksInFlight);
  };
  return std::clamp(to_launch(kFullGrid), std::min(to_launch(kBusyGrid), kAmpleSteps), kMostSteps);
}

inline int team_for(int64_t threads) {
  int team = 1;
  while (team < threads && team < kReduceThreads) team *= 2;
  return team;
}

// A single channel is one long plane.
inline Shape as_summed(const Shape& shape) {
  return shape.channels == 1 ? Shape{1, 1, shape.numel()} : shape;
}

// Shorter planes would waste much of each 32-byte sector that is read for them.
inline bool has_long_planes(const Shape& shape, Dtype dtype) {
  return shape.inner * element_bytes(dtype) >= 4 * kPackBytes;
}

inline Planned<PlanePlan> plan_planes(const Shape& shape, int lanes) {
  const int64_t latest_start = lanes - std::gcd(shape.inner, int64_t(lanes));
  const int64_t slots = ceil_div(latest_start + shape.inner, lanes), packs = shape.outer * slots;
  const int64_t steps = steps_for(packs * shape.channels);
  const int team = team_for(ceil_div(packs, steps));
  // When the channels alone fill the chip, leaving them whole saves a launch.
  const bool whole = shape.channels >= kFullGrid / 2 && packs <= kMostSteps * kReduceThreads;
  const int64_t slice_packs = whole ? packs : steps * team, slices = ceil_div(packs, slice_packs);
  return {{shape, channel_map(shape), divider(slots), team, slice_packs, slices, nullptr},
          ceil_div(slices * shape.channels * team, kReduceThreads),
          {slices, shape.channels, 1}};
}

inline Planned<ColumnPlan> plan_columns(const Shape& shape, int lanes) {
  const int64_t period = shape.channels * shape.inner, width = std::lcm(period, int64_t(lanes));
  const int64_t row_packs = width / lanes, rows = ceil_div(shape.numel(), width);
  const int64_t fewest_tiles = ceil_div(row_packs, kWidestTile);
  const int64_t tile_packs = fewest_tiles == 1 ? row_packs : round_up(ceil_div(row_packs, fewest_tiles), 4);  // sectors
  const int64_t tiles = ceil_div(row_packs, tile_packs), tile_rows = kReduceThreads / tile_packs;
  // Short columns are left whole, which saves a launch.
  const int64_t all_steps = ceil_div(rows, tile_rows);
  const int64_t steps = all_steps <= kAmpleSteps ? all_steps : std::min(steps_for(rows * row_packs), all_steps);
  const int64_t slices = ceil_div(all_steps, steps);
  return {{shape.numel(), channel_map(shape), width, rows, divider(tiles), divider(tile_packs), int(tile_rows),
           int(steps), nullptr},
          tiles * slices,
          {slices * width / period, shape.channels, shape.inner}};
}

inline Planned<FinishPlan> plan_finish(const Shape& shape, const Pair* partials) {
  const int team = team_for(ceil_div(shape.per_channel(), kPacksInFlight));
  return {{shape, divider(shape.inner), team, partials}, ceil_div(shape.channels * team, kReduceThreads)};
}

inline Planned<ProgramPlan> plan_program(const Program& call) {
  const int64_t packs = ceil_div(call.columns, kProgramLanes);
  ProgramPlan plan = {divider(packs), {}, divider(call.part_rows), 1, team_for(packs)};
  for (int d = 0; d < call.dims; ++d) plan.sizes[d] = divider(call.sizes[d]);
  if (call.has(Op::ColumnSum)) plan.team_rows = call.part_rows;
  const bool in_teams = call.has(Op::ColumnSum) || call.has(Op::RowSum);
  const int64_t threads = in_teams ? ceil_div(call.rows, plan.team_rows) * plan.team : call.rows * packs;
  return {plan, ceil_div(threads, kReduceThreads)};
}

// Whether a program cannot move whole, aligned packs by 32-bit indices.
inline bool is_general(const Program& call) {
  bool general = call.columns % kProgramLanes || is_general_size(call.rows * call.columns, kProgramLanes);
  for (const Instruction* step = call.code; step < call.code + call.length; ++step) {
    if (step->op != Op::Load && step->op != Op::Store) continue;
    const Program::Operand& operand = call.operands[step->slot];
    int64_t reach = call.columns;
    general = general || (step->varies && (operand.step != 1 || uintptr_t(operand.data) % kPackBytes));
    for (int d = 0; d < call.dims; ++d) {
      general = general || (step->varies && operand.strides[d] % kProgramLanes);
      reach += (call.sizes[d] - 1) * operand.strides[d];
    }
    general = general || is_general_size(reach, 1);
  }
  return general;
}

inline Planned<WindowPlan> plan_windows(const WindowCodes& call) {
  return {{call.numel(), divider(call.inner), divider(call.width.output), divider(call.height.output),
           divider(call.depth.output)},
          ceil_div(call.numel(), kReduceThreads * kPacksInFlight)};
}

inline Planned<GroupPlan> plan_groups(const Shape& shape, int64_t teams, int64_t terms_for_each) {
  const int team = std::min(team_for(ceil_div(terms_for_each, kPacksInFlight)), kWarp);
  return {{divider(shape.channels), divider(shape.group), shape.groups(), team},
          ceil_div(teams * team, kReduceThreads)};
}

}  // namespace safe_ops::cuda
