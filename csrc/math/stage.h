// The arithmetic of a Stage on each element, for every back end.
//
// `M` supplies the arithmetic: V (a scalar or a vector of Real), kIsDouble, splat, fma, exp, expm1, erfc (for double),
// select, at_least and at_most (which give their first argument if it is NaN or equals the bound), round (to the
// tensor's dtype and back) and kRoundingKeepsSign (rounding turns no normal number into zero). Build without
// floating-point contraction: a rebuilt tensor must have the bits of the first one, whichever loop computed it.
#pragma once

#include "formulas.h"

namespace safe_ops::math {

template <class M, Act kind>
struct StageMath : Formulas<M, kind> {
  using V = typename M::V;
  using Own = Formulas<M, kind>;

  SAFE_OPS_INLINE explicit StageMath(const Activation& act) : Own{{M::splat(act.a), M::splat(act.b)}} {}

  SAFE_OPS_INLINE static V normalize(V x, V mean, V scale, V shift) { return M::fma(x - mean, scale, shift); }

  SAFE_OPS_INLINE static V add(V v, V residual, V alpha) { return M::fma(residual, alpha, v); }

  // A computed value as the activation would have read it from memory.
  SAFE_OPS_INLINE static V as_input(V v) {
    if constexpr (kind == Act::None || (Own::kKeepsOrZeroes && M::kRoundingKeepsSign)) {
      return v;
    } else {
      return M::round(v);
    }
  }

  // Selects rather than multiplies, so that a masked inf or NaN gives 0.
  template <class Condition>
  SAFE_OPS_INLINE V gate(Condition passed, V dy) const {
    if constexpr (needs_of(kind) == Needs::SlopeMask) {
      return M::select(passed, dy, M::round(dy * this->a));
    } else {
      return M::select(passed, dy, M::splat(0));
    }
  }

  // dy * act'(v), rounded to the dtype.
  SAFE_OPS_INLINE V gradient(V v, V dy) const {
    if constexpr (has_mask(kind)) {
      return gate(Own::passes(v), dy);
    } else {
      return Own::gradient(v, dy);
    }
  }

  // A norm's dx in training; `offset` and `slope` come from its input_gradient_terms.
  SAFE_OPS_INLINE static V input_gradient(V g, V x, V mean, V scale, V offset, V slope) {
    return M::fma(g, scale, M::fma(x - mean, slope, offset));
  }
};

}  // namespace safe_ops::math
