// From the constants of GroupNorm and InstanceNorm to those of each of a plan's channels. Included through isa.h.
#pragma once

#include "table.h"

namespace safe_ops::cpu {
namespace {

// Calls f(group, its first channel in the plan, that channel's index in the weight) for the groups in `channels`.
template <class F>
SAFE_OPS_INLINE void each_group(const Shape& shape, const Plan& plan, Channels channels, F f) {
  const int64_t place = channels.sample * plan.shape.channels + channels.begin;
  int64_t g = place / shape.group, c = place % shape.channels;
  for (int64_t first = channels.begin; first < channels.end; first += shape.group) {
    f(g++, first, c);
    c = c + shape.group == shape.channels ? 0 : c + shape.group;
  }
}

// Fills the rows kMean, kScale and kShift of a table from a stage's constants, whichever norm made them.
template <class S>
class StageConstants {
 public:
  using Real = typename S::Real;

  StageConstants() = default;
  StageConstants(const Shape& shape, const void* constants, Workspace& workspace)
      : shape_(&shape),
        constants_(constants),
        expanded_(shape.group ? allocate<Real>(workspace, kStageRows * shape.samples * shape.channels) : nullptr) {}

  template <int kRows>
  void load(const Plan& plan, Channels channels, const Table<S, kRows>& table) const {
    table.fill(plan, channels, expanded_ ? expand(plan, channels) : constants_, kStageRows);
  }

 private:
  __attribute__((noinline)) const void* expand(const Plan& plan, Channels channels) const {
    const math::GroupConstants<Real> constants(constants_, *shape_);
    const int64_t length = plan.shape.channels, size = shape_->group;
    Real* const rows = expanded_ + channels.sample * kStageRows * length;
    each_group(*shape_, plan, channels, [&](int64_t g, int64_t first, int64_t c) {
      const auto group = constants.group(g);
#pragma omp simd
      for (int64_t i = 0; i < size; ++i) constants.expand(group, constants.channel(c + i), rows + first + i, length);
    });
    return rows;
  }

  const Shape* shape_;
  const void* constants_;
  Real* expanded_;
};

}  // namespace
}  // namespace safe_ops::cpu
