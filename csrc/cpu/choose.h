// From a value known at run time to the template instance that serves it. Included through isa.h.
#pragma once

#include "dtypes.h"
#include "plan.h"

namespace safe_ops::cpu {
namespace {

template <auto value>
using Constant = std::integral_constant<decltype(value), value>;

template <class F>
auto with_walk(Walk walk, F f) {
  if (walk == Walk::Flat) return f(Constant<Walk::Flat>{});
  return walk == Walk::Planes ? f(Constant<Walk::Planes>{}) : f(Constant<Walk::Columns>{});
}

template <class F>
auto with_act(Act kind, F f) {
#define SAFE_OPS_ROW(row, ...) \
  case Act::row:               \
    return f(Constant<Act::row>{});
  switch (kind) { SAFE_OPS_ACTIVATIONS_AND_NONE(SAFE_OPS_ROW) }
#undef SAFE_OPS_ROW
  __builtin_unreachable();
}

}  // namespace
}  // namespace safe_ops::cpu
