// The per-element formulas of every back end.
//
// `M` supplies the arithmetic: V (a scalar or a vector of Real), splat, fma, exp, select, at_least and at_most (which
// give their first argument if it is NaN or equals the bound), round (to the tensor's dtype and back) and
// kRoundingKeepsSign (rounding turns no normal number into zero). Build without floating-point contraction: a rebuilt
// tensor must have the bits of the first one, whichever loop computed it.
#pragma once

#include "../backend.h"

namespace safe_ops::math {

template <class M, Act kind>
struct StageMath {
  using V = typename M::V;
  V a, b;

  SAFE_OPS_INLINE explicit StageMath(const Activation& act) : a(M::splat(act.a)), b(M::splat(act.b)) {}

  SAFE_OPS_INLINE static V normalize(V x, V mean, V scale, V shift) { return M::fma(x - mean, scale, shift); }

  SAFE_OPS_INLINE static V add(V v, V residual, V alpha) { return M::fma(residual, alpha, v); }

  // A computed value as the activation would have read it from memory.
  SAFE_OPS_INLINE static V as_input(V v) {
    if constexpr (kind == Act::None || (kind == Act::Relu && M::kRoundingKeepsSign)) {
      return v;
    } else {
      return M::round(v);
    }
  }

  // The comparisons are written so that NaN and -0.0 come out as they do in PyTorch.
  SAFE_OPS_INLINE V value(V v) const {
    const V zero = M::splat(0);
    if constexpr (kind == Act::Relu) {
      return M::at_least(v, zero);
    } else if constexpr (kind == Act::Clamp) {
      return M::at_most(M::at_least(v, a), b);
    } else if constexpr (kind == Act::Leaky) {
      return v > zero ? v : v * a;
    } else if constexpr (kind == Act::Silu) {
      return v / (M::splat(1) + M::exp(-v));
    } else if constexpr (kind == Act::Hardswish) {
      return v * (M::at_most(M::at_least(v + M::splat(3), zero), M::splat(6)) * M::splat(1.0 / 6));
    } else {
      return v;
    }
  }

  // The mask's bit: whether the gradient passes unchanged.
  SAFE_OPS_INLINE auto passes(V v) const {
    if constexpr (kind == Act::Relu) {
      return !(v <= M::splat(0));
    } else if constexpr (kind == Act::Clamp) {
      return (v > a) & (v < b);
    } else {
      return v > M::splat(0);
    }
  }

  // Selects rather than multiplies, so that a masked inf or NaN gives 0.
  template <class Condition>
  SAFE_OPS_INLINE V gate(Condition passed, V dy) const {
    if constexpr (kind == Act::Leaky) {
      return M::select(passed, dy, M::round(dy * a));
    } else {
      return M::select(passed, dy, M::splat(0));
    }
  }

  // dy * act'(v), rounded to the dtype.
  SAFE_OPS_INLINE V gradient(V v, V dy) const {
    const V one = M::splat(1);
    if constexpr (has_mask(kind)) {
      return gate(passes(v), dy);
    } else if constexpr (kind == Act::Silu) {
      const V sigmoid = one / (one + M::exp(-v));
      return M::round(dy * sigmoid * M::fma(v, one - sigmoid, one));
    } else if constexpr (kind == Act::Hardswish) {
      const V ramp = M::round(dy * M::fma(v, M::splat(1.0 / 3), M::splat(0.5)));
      return v <= M::splat(-3) ? M::splat(0) : (v >= M::splat(3) ? dy : ramp);
    } else {
      return dy;
    }
  }

  // BatchNorm's dx in training; `offset` and `slope` come from math::input_gradient_terms.
  SAFE_OPS_INLINE static V input_gradient(V g, V x, V mean, V scale, V offset, V slope) {
    return M::fma(g, scale, M::fma(x - mean, slope, offset));
  }
};

}  // namespace safe_ops::math
