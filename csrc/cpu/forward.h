// Backend::forward: normalise, add, activate and write the mask, in one pass. Included through isa.h.
#pragma once

#include "../math/stage.h"
#include "choose.h"
#include "groups.h"

namespace safe_ops::cpu {
namespace {

constexpr int64_t kBlockElements = 2048;  // that one stage hands to the next, within the first-level cache

// One stage of a call, ready to run on any range of elements that starts on a byte of the mask.
template <class S>
class StageRunner {
 public:
  StageRunner() = default;

  StageRunner(const Plan& plan, const Forward& call, int index, Workspace& workspace)
      : plan_(&plan), call_(&call), stage_(&call.stages[index]), alpha_(index ? 1 : call.alpha) {
    if (stage_->constants) {
      table_ = {plan, workspace};
      constants_ = {call.shape, stage_->constants, workspace};
    }
    loop_ = with_walk(stage_->constants ? plan.walk : Walk::Flat, [&](auto walk) {
      return with_act(stage_->act.kind, [&](auto kind) { return &loop<decltype(walk)::value, decltype(kind)::value>; });
    });
  }

  void load_constants(Channels channels) const {
    if (stage_->constants) constants_.load(*plan_, channels, table_);
  }

  void operator()(Run elements) const { (*this)(elements, call_->residual, call_->y); }
  void operator()(Run elements, const void* residual, void* y) const { loop_(*this, elements, residual, y); }

 private:
  using V = typename S::V;

  template <Walk walk, Act kind>
  static void loop(const StageRunner& self, const Run elements, const void* const residual, void* const output) {
    using Math = math::StageMath<S, kind>;
    constexpr bool flat = walk == Walk::Flat;
    // Local copies: the compiler must assume that a store changes anything it reaches through a pointer.
    const Math math(self.stage_->act);
    const void* const x = self.stage_->x;
    // Neither the block between stages nor a tensor that this loop has just read gains from streaming.
    const bool is_fresh = output == self.call_->y && output != x && output != residual;
    const int tensors = 1 + self.call_->stage_count + bool(self.call_->residual);
    const Sink<S> y(output, elements.begin, is_fresh && self.plan_->streams(sizeof(typename S::Element), tensors));
    const V alpha = S::splat(self.alpha_);
    uint8_t* const mask = self.call_->mask;

    // Each flag is a bool, or a Constant in the common cases, whose loops then hold no tests. Beside the arithmetic of
    // a smooth activation, the tests cost nothing.
    const auto run = [&](auto adds_before, auto adds_after, auto masks) SAFE_OPS_LAMBDA {
      const auto body = [&](auto lanes, const V* k) SAFE_OPS_LAMBDA {
        const bool untouched = flat && !std::is_same_v<decltype(masks), bool> && !adds_before;
        // Long arithmetic fills the window in which the processor would look ahead by itself.
        if (is_smooth(kind) || (!flat && y.streams)) {
          lanes.prefetch(x, elements.ahead);
          if (adds_before) lanes.prefetch(residual, elements.ahead);
          if (!y.streams) lanes.prefetch(output, kPrefetchElements);
        }
        V v = lanes.load(x);
        if (!flat) v = Math::normalize(v, k[kMean], k[kScale], k[kShift]);
        if (adds_before) v = Math::add(flat ? v : S::round(v), lanes.load(residual), alpha);
        if (!untouched) v = Math::as_input(v);
        if constexpr (has_mask(kind)) {
          if (masks) write_mask<S>(mask, lanes, math.passes(v));
        }
        v = math.value(v);
        if (adds_after) v = Math::add(S::round(v), lanes.load(residual), alpha);
        lanes.store(y, untouched && Math::kKeepsOrZeroes ? S::pack_exact(v) : S::pack(v));
      };
      traverse<walk>(*self.plan_, self.table_, elements, body);
    };
    constexpr Constant<true> yes;
    constexpr Constant<false> no;
    const bool masks = self.call_->mask, before = residual && !self.stage_->activate_first, after = residual && !before;
    constexpr bool often_adds = S::kTuned && (kind == Act::None || kind == kResidualAct);
    if (S::kTuned && !is_smooth(kind) && !residual && !masks) {
      run(no, no, no);
    } else if (S::kTuned && flat && has_mask(kind) && !residual) {
      run(no, no, yes);
    } else if (often_adds && before && !masks) {
      run(yes, no, no);
    } else if (often_adds && has_mask(kind) && before) {
      run(yes, no, yes);
    } else {
      run(before, after, masks);
    }
  }

  const Plan* plan_;
  const Forward* call_;
  const Stage* stage_;
  double alpha_;
  Table<S, kStageRows> table_;
  StageConstants<S> constants_;
  void (*loop_)(const StageRunner&, Run, const void*, void*);
};

template <class S>
void run_forward(const Forward& call, Workspace& workspace) {
  const Stage* stages = call.stages;
  const int count = call.stage_count;
  const Plan plan(call.shape, std::any_of(stages, stages + count, [](const Stage& s) { return s.constants; }));
  StageRunner<S> runners[kMaxStages];
  for (int i = 0; i < count; ++i) {
    runners[i] = {plan, call, i, workspace};
    plan.each_sample([&](Channels channels) { runners[i].load_constants(channels); });
  }
  if (count == 1) return plan.spread(runners[0]);
  // The stages hand over through a block that stays in the first-level cache, and the last one writes y.
  plan.spread([&](Range share) {
    alignas(64) typename S::Element carried[kBlockElements];
    for (int64_t at = share.begin; at < share.end; at += kBlockElements) {
      // The address that the block would have as part of a whole tensor.
      void* const as_tensor = reinterpret_cast<void*>(uintptr_t(carried) - at * sizeof *carried);
      const Run elements{{at, std::min(at + kBlockElements, share.end)}};
      for (int i = 0; i < count; ++i) {
        runners[i](elements, i ? as_tensor : call.residual, i + 1 < count ? as_tensor : call.y);
      }
    }
  });
}

}  // namespace
}  // namespace safe_ops::cpu
