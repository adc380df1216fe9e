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
  switch (kind) {
    case Act::Relu:
      return f(Constant<Act::Relu>{});
    case Act::Clamp:
      return f(Constant<Act::Clamp>{});
    case Act::Leaky:
      return f(Constant<Act::Leaky>{});
    case Act::Silu:
      return f(Constant<Act::Silu>{});
    case Act::Hardswish:
      return f(Constant<Act::Hardswish>{});
    default:
      return f(Constant<Act::None>{});
  }
}

template <class F>
void with_dtype(Dtype dtype, F f) {
  switch (dtype) {
    case Dtype::Float:
      return f(Float{});
    case Dtype::Double:
      return f(Double{});
    case Dtype::BFloat16:
      return f(BFloat16{});
    case Dtype::Half:
      return f(Half{});
  }
}

}  // namespace
}  // namespace safe_ops::cpu
