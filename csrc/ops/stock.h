// Stock's operator for each activation, and how its arguments stand to the row's parameters.
//
// As a rule it has the row's name, and takes the parameters as scalars. The two forms of GELU are one operator, which a
// string tells apart. ELU has two more scalars, which are 1 unless it stands for SELU or CELU.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>
#include <string_view>

#include "../math/activations.h"

namespace safe_ops::ops {

// Turns an index sequence into a list of that many parameters of one type.
template <class T, size_t>
using Repeat = T;

// The row that names the operator.
constexpr Act operator_of(Act kind) {
  return kind == Act::GeluTanh ? Act::Gelu : kind;
}

template <class...>
struct Types {};

// Those of the operator's arguments after the tensor, for a row with that many parameters.
template <Act kind, size_t... each>
constexpr auto stock_arguments(std::index_sequence<each...>) {
  if constexpr (kind == Act::Gelu) {
    return Types<std::string_view>();
  } else if constexpr (kind == Act::Elu) {
    return Types<const c10::Scalar&, const c10::Scalar&, const c10::Scalar&>();
  } else {
    return Types<Repeat<const c10::Scalar&, each>...>();
  }
}

// The activation that a call of an operator asks for, if the table has it.
template <Act kind, class... Arguments>
std::optional<Activation> from_stock(const Arguments&... arguments) {
  if constexpr (kind == Act::Gelu) {
    if (((arguments == "tanh") && ...)) return Activation{Act::GeluTanh};
    return ((arguments == "none") && ...) ? std::optional(Activation{kind}) : std::nullopt;
  } else {
    if ((arguments.isComplex() || ...)) return std::nullopt;
    const double values[3] = {arguments.toDouble()...};
    if (kind != Act::Elu) return Activation{kind, values[0], values[1]};
    return values[1] == 1 && values[2] == 1 ? std::optional(Activation{kind, values[0]}) : std::nullopt;
  }
}

// The other way round. The operator takes as many of these as it has arguments.
inline torch::jit::Stack to_stock(const at::Tensor& input, const Activation& act) {
  if (operator_of(act.kind) == Act::Gelu) return {input, act.kind == Act::Gelu ? "none" : "tanh"};
  if (act.kind == Act::Elu) return {input, c10::Scalar(act.a), 1, 1};
  return {input, c10::Scalar(act.a), c10::Scalar(act.b)};
}

c10::OperatorHandle stock_operator(Act kind, bool in_place);

// With no activation, the result is `input` itself.
at::Tensor stock_activation(const at::Tensor& input, const Activation& act, bool in_place);

}  // namespace safe_ops::ops
