// The small kernels that let GroupNorm and InstanceNorm run on BatchNorm's, with a channel for each plane.
#pragma once

#include "../../math/group.h"
#include "reduce.h"

namespace safe_ops::cuda {

struct GroupKernel {
  using Call = GroupCall;
  using Plan = GroupPlan;
  using Kept = math::GroupConstants<Real>;
  static constexpr int kThreads = kReduceThreads;
};

// A thread fills the stage's rows of the table for one plane. Given moments, it also writes the constants.
struct GroupTable : GroupKernel {
  SAFE_OPS_INLINE static void run(const Call& call, const Plan& plan) {
    const Index plane = thread_in_grid(), planes = Index(call.shape.samples * call.shape.channels);
    if (plane >= planes) return;
    const Index c = divide(plane, plan.channels).remainder;
    const auto [g, member] = divide(plane, plan.group);
    const Kept kept(call.norm.constants, call.shape, plan.groups);
    Kept::Channel channel;
    Kept::Group group;
    if (const double* moments = call.sums) {
      channel = Kept::channel_from(call.norm, c);
      group = Kept::group_from({moments[2 * plan.groups], moments[g], moments[plan.groups + g]}, call.norm.eps);
      if (plane == c) kept.store(c, channel);
      if (member == 0) kept.store(g, group);
    } else {
      channel = kept.channel(c);
      group = kept.group(g);
    }
    Kept::expand(group, channel, static_cast<Real*>(call.table) + plane, planes);
  }
};

// From each plane's two sums. There is a team for each group, which writes its rows for dx, and then one for each
// channel, which writes the parameters' gradients.
struct GroupGradients : GroupKernel {
  SAFE_OPS_INLINE static void run(const Call& call, const Plan& plan) {
    const Shape& shape = call.shape;
    const Kept kept(call.norm.constants, shape, plan.groups);
    const Index planes = Index(shape.samples * shape.channels), size = Index(shape.group);
    const Index index = divide_by_team(thread_in_grid(), plan.team), rank = rank_in_team(plan.team);
    const bool of_group = index < Index(plan.groups);
    const Index c = index - Index(plan.groups);
    const Index count = of_group ? size : c < Index(shape.channels) ? Index(shape.samples) : 0;

    Pair total = {0, 0};
#pragma unroll 1
    for (Index i = rank; i < count; i += plan.team) {
      const Index plane = of_group ? index * size + i : i * Index(shape.channels) + c;
      const double sum = call.sums[plane], dot = call.sums[planes + plane];
      const double weight = kept.channel(divide(plane, plan.channels).remainder).weight;
      const Kept::Group group = kept.group(divide(plane, plan.group).quotient);
      total.merge(of_group ? Pair{weight * sum, weight * dot} : Pair{sum, group.weight_gradient(sum, dot)});
    }
    total = team_total(total, plan.team);  // within a warp, every thread gets it

    if (of_group) {
      Real offset, slope;
      kept.group(index).input_gradient_terms(shape, total.first, total.second, offset, slope);
      Real* const column = static_cast<Real*>(call.table) + index * size;
#pragma unroll 1
      for (Index i = rank; i < size; i += plan.team) {
        column[kOffset * planes + i] = offset;
        column[kSlope * planes + i] = slope;
      }
    } else if (rank == 0 && count) {
      if (call.dbias) static_cast<Real*>(call.dbias)[c] = Real(total.first);
      if (call.dweight) static_cast<Real*>(call.dweight)[c] = Real(total.second);
    }
  }
};

}  // namespace safe_ops::cuda
