// The value and the derivative of each row of activations.h, for one scalar or one vector.
//
// `M` supplies the arithmetic: see stage.h. An activation with a mask defines `passes`, the mask's bit. Any other
// defines `gradient`, which is dy * act'(v) rounded to the dtype. The comparisons are written so that NaN and -0.0
// come out as they do in PyTorch.
#pragma once

#include "program.h"

namespace safe_ops::math {

template <class M>
struct Parameters {
  using V = typename M::V;
  V a, b;

  // True if the value is always the input itself or zero, in which case the input need not be rounded first.
  static constexpr bool kKeepsOrZeroes = false;
};

template <class M, Act kind, class V = typename M::V>
struct Formulas;

template <class M, class V>
struct Formulas<M, Act::None, V> : Parameters<M> {
  SAFE_OPS_INLINE V value(V v) const { return v; }
  SAFE_OPS_INLINE V gradient(V, V dy) const { return dy; }
};

template <class M, class V>
struct Formulas<M, Act::Relu, V> : Parameters<M> {
  static constexpr bool kKeepsOrZeroes = true;
  SAFE_OPS_INLINE V value(V v) const { return M::at_least(v, M::splat(0)); }
  SAFE_OPS_INLINE auto passes(V v) const { return !(v <= M::splat(0)); }
};

template <class M, class V>
struct Formulas<M, Act::Hardtanh, V> : Parameters<M> {
  SAFE_OPS_INLINE V value(V v) const { return M::at_most(M::at_least(v, this->a), this->b); }
  SAFE_OPS_INLINE auto passes(V v) const { return (v > this->a) & (v < this->b); }
};

template <class M, class V>
struct Formulas<M, Act::LeakyRelu, V> : Parameters<M> {
  SAFE_OPS_INLINE V value(V v) const { return v > M::splat(0) ? v : v * this->a; }
  SAFE_OPS_INLINE auto passes(V v) const { return v > M::splat(0); }
};

template <class M, class V>
struct Formulas<M, Act::Silu, V> : Parameters<M> {
  SAFE_OPS_INLINE V value(V v) const { return v / (M::splat(1) + M::exp(-v)); }
  SAFE_OPS_INLINE V gradient(V v, V dy) const {
    const V one = M::splat(1), sigmoid = one / (one + M::exp(-v));
    return M::round(dy * sigmoid * M::fma(v, one - sigmoid, one));
  }
};

template <class M, class V>
struct Formulas<M, Act::Hardswish, V> : Parameters<M> {
  SAFE_OPS_INLINE V value(V v) const {
    return v * (M::at_most(M::at_least(v + M::splat(3), M::splat(0)), M::splat(6)) * M::splat(1.0 / 6));
  }
  SAFE_OPS_INLINE V gradient(V v, V dy) const {
    const V ramp = M::round(dy * M::fma(v, M::splat(1.0 / 3), M::splat(0.5)));
    return v <= M::splat(-3) ? M::splat(0) : (v >= M::splat(3) ? dy : ramp);
  }
};

template <class M, class V>
struct Formulas<M, Act::Gelu, V> : Parameters<M> {
  SAFE_OPS_INLINE V value(V v) const { return v * normal_cdf(v, bell(v)); }
  SAFE_OPS_INLINE V gradient(V v, V dy) const {
    const V height = bell(v);
    return M::round(dy * M::fma(v, height * M::splat(0.3989422804014327), normal_cdf(v, height)));  // 1 / sqrt(2 pi)
  }
  SAFE_OPS_INLINE static V bell(V v) { return M::exp(v * v * M::splat(-0.5)); }

  SAFE_OPS_INLINE static V normal_cdf(V v, [[maybe_unused]] V height) {
    if constexpr (M::kIsDouble) {
      return M::splat(0.5) * M::erfc(v * M::splat(-0.7071067811865476));
    } else {
      // The area beyond |v| over the bell's height there, as a polynomial in t. The fit is within 1e-8 of the area.
      const V t = M::splat(1) / M::fma(M::at_least(v, -v), M::splat(0.28), M::splat(1));
      V ratio = M::fma(M::splat(-0.105607872), t, M::splat(0.389059111));
      ratio = M::fma(M::fma(ratio, t, M::splat(-0.235675923)), t, M::splat(0.267851827));
      ratio = M::fma(M::fma(ratio, t, M::splat(0.0679189989)), t, M::splat(0.116453856));
      const V beyond = ratio * t * height;
      return v < M::splat(0) ? beyond : M::splat(1) - beyond;
    }
  }
};

// (1 + tanh(u)) / 2 is the sigmoid of 2u, where 2u = kLinear * v + kCubic * v^3.
template <class M, class V>
struct Formulas<M, Act::GeluTanh, V> : Parameters<M> {
  static constexpr double kLinear = 1.5957691216057308, kCubic = kLinear * 0.044715;
  SAFE_OPS_INLINE V value(V v) const { return v / (M::splat(1) + odds_against(v)); }
  SAFE_OPS_INLINE V gradient(V v, V dy) const {
    const V one = M::splat(1), odds = odds_against(v), sigmoid = one / (one + odds);
    const V rest = v > M::splat(0) ? odds * sigmoid : one - sigmoid;  // near 1, the difference would cancel
    // Far out, the sigmoid is flat, and a square that overflowed would turn its zero slope into NaN.
    const V slope = M::fma(M::at_most(v * v, M::splat(1e4)), M::splat(3 * kCubic), M::splat(kLinear));
    return M::round(dy * M::fma(v * sigmoid * rest, slope, sigmoid));
  }
  SAFE_OPS_INLINE static V odds_against(V v) {
    return M::exp(v * M::fma(v * v, M::splat(-kCubic), M::splat(-kLinear)));
  }
};

// tanh(softplus(v)) is n / (n + 2), where n = e^v * (e^v + 2). Beyond kFlat that is 1, even in double.
template <class M, class V>
struct Formulas<M, Act::Mish, V> : Parameters<M> {
  static constexpr double kFlat = 21;
  SAFE_OPS_INLINE V value(V v) const {
    const V e = M::exp(M::at_most(v, M::splat(kFlat))), n = e * (e + M::splat(2));
    return v * (n / (n + M::splat(2)));
  }
  SAFE_OPS_INLINE V gradient(V v, V dy) const {
    const V e = M::exp(M::at_most(v, M::splat(kFlat))), n = e * (e + M::splat(2));
    const V share = M::splat(1) / (n + M::splat(2)), bend = (e * share) * (M::fma(e, M::splat(4), M::splat(4)) * share);
    return M::round(dy * M::fma(v, v > M::splat(kFlat) ? M::splat(0) : bend, n * share));
  }
};

template <class M, class V>
struct Formulas<M, Act::Elu, V> : Parameters<M> {
  SAFE_OPS_INLINE V value(V v) const { return v < M::splat(0) ? this->a * M::expm1(v) : v; }
  SAFE_OPS_INLINE V gradient(V v, V dy) const {
    const V slope = this->b > M::splat(0) ? v + this->a : this->a * M::exp(v);  // see reading_output
    return v > M::splat(0) ? dy : M::round(dy * slope);
  }
};

// One instruction of a program, before its rounding.
template <class M, Op op, Act kind, class V = typename M::V>
SAFE_OPS_INLINE V compute(V a, [[maybe_unused]] V b, [[maybe_unused]] V c) {
  if constexpr (op == Op::Negate) return -a;
  if constexpr (op == Op::Add) return a + b;
  if constexpr (op == Op::Subtract) return a - b;
  if constexpr (op == Op::Multiply) return a * b;
  if constexpr (op == Op::Divide) return a / b;
  if constexpr (op == Op::Choose) return a > M::splat(0) ? b : c;
  if constexpr (op == Op::Sigmoid) return M::splat(1) / (M::splat(1) + M::exp(-a));
  if constexpr (op == Op::Activate) return Formulas<M, kind>{}.value(a);
  if constexpr (op == Op::Gate) return Formulas<M, kind>{}.gradient(a, b);
  if constexpr (op == Op::Tanh) {
    // Near 0 the quotient would cancel, so a polynomial takes over, which is fitted to a relative 1e-8.
    const V size = M::at_least(a, -a), square = a * a;
    V bend = M::fma(M::splat(-0.00590823451), square, M::splat(0.0208081659));
    bend = M::fma(M::fma(bend, square, M::splat(-0.0537878126)), square, M::splat(0.133319765));
    bend = M::fma(bend, square, M::splat(-0.333333015));
    const V far = M::splat(1) - M::splat(2) / (M::exp(size + size) + M::splat(1));
    return size < M::splat(0.6) ? a * M::fma(square, bend, M::splat(1)) : (a < M::splat(0) ? -far : far);
  }
  return a;
}

// The gradient of cross-entropy for one class, but for the target's `hit`. See Slopes in loss.h.
template <class M, class V = typename M::V>
SAFE_OPS_INLINE V loss_slope(V x, V largest, V log_sum, V scale, V weighted_spread) {
  return M::fma(M::exp((x - largest) - log_sum), scale, -weighted_spread);
}

}  // namespace safe_ops::math
