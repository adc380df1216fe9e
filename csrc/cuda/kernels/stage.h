// The formulas of math/stage.h on a pack: a stage's value, and the gradient that passes its activation.
#pragma once

#include "channels.h"

namespace safe_ops::cuda {

using Linear = math::StageMath<D, Act::None>;

template <Act kind>
struct ActivationMath : math::StageMath<D, kind> {
  using math::StageMath<D, kind>::StageMath;
  static constexpr bool kHasMask = has_mask(kind);
};

// Calls f(formulas), unless there is no activation.
template <class F>
SAFE_OPS_INLINE void with_activation(const Activation& act, F f) {
#define SAFE_OPS_ROW(row, ...)                                                          \
  if constexpr (kMayHave<Trait::row>) {                                                 \
    if (has<Trait::row>(act.kind == Act::row)) return f(ActivationMath<Act::row>(act)); \
  }
  SAFE_OPS_ACTIVATIONS(SAFE_OPS_ROW)
#undef SAFE_OPS_ROW
}

// A pack on its way through a stage. Each step takes its input as if from memory, which needs a rounding only after
// another step.
class Value {
 public:
  SAFE_OPS_INLINE explicit Value(const Lanes& x) : v_(x) {}

  SAFE_OPS_INLINE Pack packed() const { return pack(v_); }

  template <class K>
  SAFE_OPS_INLINE void normalize(const K& k) {
#pragma unroll
    for (int i = 0; i < kLanes; ++i) v_[i] = Linear::normalize(v_[i], k(kMean, i), k(kScale, i), k(kShift, i));
    is_computed_ = true;
  }

  SAFE_OPS_INLINE void add(const Pack& residual, Real alpha) {
    const Lanes r = unpack(residual);
#pragma unroll
    for (int i = 0; i < kLanes; ++i) v_[i] = Linear::add(needs_rounding() ? D::round(v_[i]) : v_[i], r[i], alpha);
    is_computed_ = true;
  }

  // Returns the mask's bits.
  SAFE_OPS_INLINE unsigned activate(const Activation& act) {
    unsigned bits = 0;
    with_activation(act, [&](auto math) {
#pragma unroll
      for (int i = 0; i < kLanes; ++i) {
        const Real v = input_of(math, i);
        if constexpr (decltype(math)::kHasMask) bits |= math.passes(v) ? 1u << i : 0;
        v_[i] = math.value(v);
      }
      is_computed_ = true;
    });
    return bits;
  }

  // Multiplies g by the activation's derivative at this value.
  SAFE_OPS_INLINE void differentiate(const Activation& act, Lanes& g) const {
    with_activation(act, [&](auto math) {
#pragma unroll
      for (int i = 0; i < kLanes; ++i) g[i] = math.gradient(input_of(math, i), g[i]);
    });
  }

 private:
  // Where the steps are not known at compile time, a needless rounding costs less than the test.
  SAFE_OPS_INLINE bool needs_rounding() const { return kManyStages || is_computed_; }

  template <class Math>
  SAFE_OPS_INLINE Real input_of(const Math& math, int lane) const {
    return needs_rounding() ? math.as_input(v_[lane]) : v_[lane];
  }

  Lanes v_;
  bool is_computed_ = false;
};

SAFE_OPS_INLINE bool recomputes_input(const Backward& call) {
  return !has<Trait::Masks>(call.mask) && !has<Trait::None>(call.stage.act.kind == Act::None);
}

// One pack of what backward reads.
struct GradientInput {
  Pack dy, x;
  unsigned mask_byte;

  SAFE_OPS_INLINE static GradientInput read(const Backward& call, Span span, bool with_x) {
    const bool with_mask = has<Trait::Masks>(call.mask && span.count);
    return {load(call.dy, span), has<Trait::ReadsInput>(with_x) ? load(call.stage.x, span) : Pack{},
            with_mask ? call.mask[span.at >> 3] : 0u};
  }

  // g = dy * act'(...). Few calls have a residual to read, so it is not given registers in advance.
  template <class K>
  SAFE_OPS_INLINE Lanes gate(const Backward& call, Span span, const Lanes& x_values, const K& k) const {
    const Activation& act = call.stage.act;
    Lanes g = unpack(dy);
    if (recomputes_input(call)) {
      Value v(x_values);
      if (has<Trait::Normalizes>(call.stage.constants)) v.normalize(k);
      if (has<Trait::Adds>(call.residual)) v.add(load(call.residual, span), 1);
      v.differentiate(act, g);
    } else if (has<trait_of(kSlopeMasked)>(needs_of(act.kind) == Needs::SlopeMask)) {
      apply_mask(g, span, ActivationMath<kSlopeMasked>(act));
    } else if (has<Trait::Masks>(call.mask)) {
      apply_mask(g, span, ActivationMath<kZeroMasked>(act));
    }
    return g;
  }

 private:
  template <class Math>
  SAFE_OPS_INLINE void apply_mask(Lanes& g, Span span, const Math& math) const {
    const unsigned bits = kLanes == 8 ? mask_byte : mask_byte >> (span.at & 7);
#pragma unroll
    for (int i = 0; i < kLanes; ++i) g[i] = math.gate(has_lane(bits, i), g[i]);
  }
};

}  // namespace safe_ops::cuda
