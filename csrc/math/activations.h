// The table of activations. The kernels, the ops, their schemas, the routing and all names follow from it.
//
// A row needs its formulas in formulas.h and its derivative in autograd/gate.cpp, or the build fails.
#pragma once

#include "portable.h"

namespace safe_ops {

// What backward needs to know of an activation's input.
enum class Needs {
  Nothing,
  ZeroMask,   // one bit an element: the gradient passes unchanged, or is zero
  SlopeMask,  // one bit an element: it passes unchanged, or is multiplied by the first parameter
  Input,
};

// The columns are: the kind; its name, which is that of the ATen operator unless ops/stock.h says otherwise; the number
// of its scalar parameters; those parameters as torch.ops.safe_ops declares them; and what backward needs.
#define SAFE_OPS_ACTIVATIONS(ROW)                                           \
  ROW(Relu, "relu", 0, "", ZeroMask)                                        \
  ROW(Hardtanh, "hardtanh", 2, ", float min_val, float max_val", ZeroMask)  \
  ROW(LeakyRelu, "leaky_relu", 1, ", float negative_slope=0.01", SlopeMask) \
  ROW(Silu, "silu", 0, "", Input)                                           \
  ROW(Hardswish, "hardswish", 0, "", Input)                                 \
  ROW(Gelu, "gelu", 0, "", Input)                                           \
  ROW(GeluTanh, "gelu_tanh", 0, "", Input)                                  \
  ROW(Mish, "mish", 0, "", Input)                                           \
  ROW(Elu, "elu", 1, ", float alpha=1.0", Input)

// The table with a first row for no activation at all.
#define SAFE_OPS_ACTIVATIONS_AND_NONE(ROW) ROW(None, "none", 0, "", Nothing) SAFE_OPS_ACTIVATIONS(ROW)

#define SAFE_OPS_ROW(kind, ...) kind,
enum class Act { SAFE_OPS_ACTIVATIONS_AND_NONE(SAFE_OPS_ROW) };
#undef SAFE_OPS_ROW

struct Activation {
  Act kind = Act::None;
  double a = 0, b = 0;  // the operator's scalar parameters, in order
};

SAFE_OPS_INLINE constexpr Needs needs_of(Act kind) {
#define SAFE_OPS_ROW(row, name, count, parameters, needs) \
  case Act::row:                                          \
    return Needs::needs;
  switch (kind) { SAFE_OPS_ACTIVATIONS_AND_NONE(SAFE_OPS_ROW) }
#undef SAFE_OPS_ROW
  __builtin_unreachable();
}

SAFE_OPS_INLINE constexpr bool has_mask(Act kind) {
  return needs_of(kind) == Needs::ZeroMask || needs_of(kind) == Needs::SlopeMask;
}

SAFE_OPS_INLINE constexpr bool is_smooth(Act kind) {
  return needs_of(kind) == Needs::Input;
}

// Activations with the same kind of mask apply it alike, so backward is compiled for one of each.
constexpr Act kZeroMasked = Act::Relu, kSlopeMasked = Act::LeakyRelu;

// The activation that follows most residual adds. It has an op of its own with the add, and tuned loops.
constexpr Act kResidualAct = Act::Relu;

// Whether stock's backward needs the operator's output. If not, it needs the input, of which an in-place call keeps a
// copy.
constexpr bool stock_saves_output(Act kind, bool in_place) {
  return kind == Act::Relu || ((kind == Act::LeakyRelu || kind == Act::Elu) && in_place);
}

// An activation with no mask whose derivative follows from its output. In place, it keeps that, and needs no copy of
// its input. Backward is then given the output as x, and these parameters.
constexpr bool can_keep_output(const Activation& act) {
  return act.kind == Act::Elu && act.a > 0;
}

constexpr Activation reading_output(const Activation& act) {
  return {act.kind, act.a, 1};
}

// Whether stock makes the result with empty_like. TensorIterator makes the others, and picks its own strides for
// dimensions of size 1.
constexpr bool stock_copies_strides(Act kind) {
  return kind == Act::Hardtanh;
}

// Stock has the last word on parameters that the formulas do not cover.
constexpr bool has_formulas(const Activation& act) {
  return act.kind != Act::Hardtanh || act.a <= act.b;
}

}  // namespace safe_ops
