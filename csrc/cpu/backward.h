// Backend::backward: one pass for the sums, where they are needed, and one for dx. Included through isa.h.
#pragma once

#include "../math/stage.h"
#include "totals.h"

namespace safe_ops::cpu {
namespace {

// g = dy * act'(...) for one vector, from the mask or from x.
template <class S, Act kind, bool masked>
struct Gate {
  using V = typename S::V;
  using Math = math::StageMath<S, kind>;
  static constexpr bool kReadsInput = kind != Act::None && !masked;
  static constexpr bool kCostly = is_smooth(kind);
  const Math math;
  const void *dy, *residual;
  const uint8_t* mask;

  SAFE_OPS_INLINE explicit Gate(const Backward& call)
      : math(call.stage.act), dy(call.dy), residual(call.residual), mask(call.mask) {}

  template <bool flat, class Lanes>
  SAFE_OPS_INLINE V apply(const Lanes& lanes, V v, const V* k) const {
    if constexpr (masked) return math.gate(read_mask(mask, lanes.at), lanes.load(dy));
    if constexpr (kReadsInput && !flat) {
      v = Math::normalize(v, k[kMean], k[kScale], k[kShift]);
      if (!has_mask(kind) && residual) v = Math::add(S::round(v), lanes.load(residual), S::splat(1));
      v = Math::as_input(v);
    }
    return math.gradient(v, lanes.load(dy));
  }
};

template <class S, class F>
auto with_gate(const Backward& call, F f) {
  if (call.mask) {
    if (needs_of(call.stage.act.kind) == Needs::SlopeMask) return f(static_cast<Gate<S, kSlopeMasked, true>*>(nullptr));
    return f(static_cast<Gate<S, kZeroMasked, true>*>(nullptr));
  }
  return with_act(call.stage.act.kind,
                  [&](auto kind) { return f(static_cast<Gate<S, decltype(kind)::value, false>*>(nullptr)); });
}

// Sums g and g * (x - mean) over a slice, and writes a costly g to call.dresidual if there is one.
template <class S, class G>
void sum_gradient(const Backward& call, const Partials<S>& partials, Table<S, kBackwardRows> table, Channels channels,
                  const Slice& slice, int64_t index, int thread) {
  using V = typename S::V;
  const G gate(call);
  // With no x only dbias is wanted, and any readable tensor will do for the sum that nobody reads.
  const void* const x = call.stage.x ? call.stage.x : call.dy;
  const Sink<S> out(call.dresidual);
  const auto own = table.of_sample(channels.sample);
  partials.sum(channels, slice, index, thread, own, [&](auto lanes, const V* k, V& a, V& b) SAFE_OPS_LAMBDA {
    if (G::kCostly) {
      lanes.prefetch(x, kPrefetchElements);
      lanes.prefetch(gate.dy, kPrefetchElements);
      if (G::kCostly && out.data) lanes.prefetch(out.data, kPrefetchElements);
    }
    const V input = lanes.load(x);
    const V g = lanes.keep(gate.template apply<false>(lanes, input, k));
    if (G::kCostly && out.data) lanes.store(out, S::pack_exact(g));
    a += g;
    b = S::fma(g, lanes.keep(input - k[kMean]), b);
  });
}

// Writes dx and dresidual, whichever are asked for.
template <class S, class G, Walk walk>
void write_gradient(const Backward& call, const Plan& plan, Table<S, kBackwardRows> table, Run elements) {
  using V = typename S::V;
  const G gate(call);
  const void* const x = call.stage.x;
  const int tensors = 1 + bool(x) + bool(call.dx) + bool(call.dresidual);
  const bool streams = call.dx != call.dy && plan.streams(sizeof(typename S::Element), tensors);
  const Sink<S> dx(call.dx, elements.begin, streams), dresidual(call.dresidual, elements.begin, streams);
  if constexpr (walk == Walk::Flat) {
    traverse<walk>(plan, table, elements, [&](auto lanes, const V* k) SAFE_OPS_LAMBDA {
      if (G::kCostly) {
        lanes.prefetch(x, kPrefetchElements);
        lanes.prefetch(gate.dy, kPrefetchElements);
      }
      lanes.store(dx, S::pack_exact(gate.template apply<true>(lanes, G::kReadsInput ? lanes.load(x) : V{}, k)));
    });
  } else if (call.training && dx.data) {
    traverse<walk>(plan, table, elements, [&](auto lanes, const V* k) SAFE_OPS_LAMBDA {
      if (dx.streams) {
        lanes.prefetch(x, elements.ahead);
        lanes.prefetch(gate.dy, elements.ahead);
      }
      const V input = lanes.load(x), g = gate.template apply<false>(lanes, input, k);
      if (dresidual.data) lanes.store(dresidual, S::pack_exact(g));
      lanes.store(dx, S::pack(G::Math::input_gradient(g, input, k[kMean], k[kScale], k[kOffset], k[kSlope])));
    });
  } else {
    traverse<walk>(plan, table, elements, [&](auto lanes, const V* k) SAFE_OPS_LAMBDA {
      const V g = gate.template apply<false>(lanes, G::kReadsInput ? lanes.load(x) : V{}, k);
      if (dresidual.data) lanes.store(dresidual, S::pack_exact(g));
      if (dx.data) lanes.store(dx, S::pack(g * k[kScale]));
    });
  }
}

template <class S>
void run_backward(const Backward& call, Workspace& workspace) {
  const Plan plan(call.shape, call.stage.constants);
  const bool needs_sums = !call.totals && ((call.training && call.dx) || call.dweight || call.dbias || call.sums);

  // The first pass leaves g in memory when it costs more to compute twice than to store.
  Backward first = call, second = call;
  if (needs_sums && is_smooth(call.stage.act.kind) && (call.dresidual || call.dx)) {
    second.dy = first.dresidual = call.dresidual ? call.dresidual : call.dx;
    second.stage.act = {};
    second.dresidual = nullptr;
  }

  Table<S, kBackwardRows> table;
  if (call.stage.constants) {
    table = {plan, workspace};
    const StageConstants<S> constants(call.shape, call.stage.constants, workspace);
    plan.each_sample([&](Channels channels) { constants.load(plan, channels, table); });
  }
  const auto write = with_gate<S>(second, [&](auto* gate) {
    return with_walk(plan.walk, [](auto walk) {
      return &write_gradient<S, std::remove_pointer_t<decltype(gate)>, decltype(walk)::value>;
    });
  });
  const auto apply = [&](Run elements) {
    if (second.dx || second.dresidual) write(second, plan, table, elements);
  };
  const Totals<S> totals(call, plan, table, workspace);
  if (!needs_sums) {
    if (call.totals) totals.load_terms({{0, call.shape.channels}}, call.totals, call.totals + call.shape.channels);
    return plan.spread(apply);
  }

  const Partials<S> partials(plan, workspace);
  const auto sum =
      with_gate<S>(first, [](auto* gate) { return &sum_gradient<S, std::remove_pointer_t<decltype(gate)>>; });
  plan.sum_then_apply(
      false,
      [&](Channels channels, int64_t s, int thread) {
        sum(first, partials, table, channels, plan.slice(s), s, thread);
      },
      [&](Channels channels) { totals.finish(channels, partials); }, apply);
  totals.add_samples(partials, workspace);
}

}  // namespace
}  // namespace safe_ops::cpu
