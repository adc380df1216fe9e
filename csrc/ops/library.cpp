// The ops as torch.ops.safe_ops. Each is composite: it runs our kernel and records our Function where it can,
// and is made of stock operators otherwise, which is what tracing, export and subclasses see.
#include <ATen/Context.h>
#include <ATen/ops/batch_norm.h>
#include <ATen/ops/hardswish.h>
#include <ATen/ops/hardtanh.h>
#include <ATen/ops/leaky_relu.h>
#include <ATen/ops/silu.h>
#include <torch/library.h>

#include "ops.h"

namespace safe_ops::ops {
namespace {

Tensor stock_activation(const Tensor& input, const Activation& act) {
  switch (act.kind) {
    case Act::Relu:
      return input.relu();
    case Act::Clamp:
      return at::hardtanh(input, act.a, act.b);
    case Act::Leaky:
      return at::leaky_relu(input, act.a);
    case Act::Silu:
      return at::silu(input);
    case Act::Hardswish:
      return at::hardswish(input);
    default:
      return input;
  }
}

Tensor& stock_activation_(Tensor& input, const Activation& act) {
  switch (act.kind) {
    case Act::Relu:
      return input.relu_();
    case Act::Clamp:
      return at::hardtanh_(input, act.a, act.b);
    case Act::Leaky:
      return at::leaky_relu_(input, act.a);
    case Act::Silu:
      return at::silu_(input);
    case Act::Hardswish:
      return at::hardswish_(input);
    default:
      return input;
  }
}

template <Act kind, class... Bounds>
Tensor activation(const Tensor& input, Bounds... bounds) {
  const Activation act{kind, bounds...};
  const Tensor result = activate(input, act, Write::None);
  return result.defined() ? result : stock_activation(input, act);
}

template <Act kind, class... Bounds>
Tensor& activation_(Tensor& input, Bounds... bounds) {
  const Activation act{kind, bounds...};
  return activate(input, act, Write::Sparing).defined() ? input : stock_activation_(input, act);
}

template <Act kind>
Tensor& sum_(Tensor& input, const Tensor& other, const c10::Scalar& alpha) {
  if (add(input, other, alpha, {kind}, Write::Sparing).defined()) return input;
  return stock_activation_(input.add_(other, alpha), {kind});
}

Tensor add_relu(const Tensor& input, const Tensor& other, const c10::Scalar& alpha) {
  const Tensor result = add(input, other, alpha, {Act::Relu}, Write::None);
  return result.defined() ? result : input.add(other, alpha).relu();
}

Tensor batch_norm_act(const Tensor& input, Optional running_mean, Optional running_var, Optional weight, Optional bias,
                      bool training, double momentum, double eps, Optional residual, std::string_view activation,
                      double a, double b) {
  const BatchNormArguments args{given(running_mean),
                                given(running_var),
                                given(weight),
                                given(bias),
                                training,
                                momentum,
                                eps,
                                given(residual),
                                parse_activation(activation, a, b)};
  Tensor result = batch_norm(input, args, Write::None);
  if (result.defined()) return result;
  result = at::batch_norm(input, weight, bias, running_mean, running_var, training, momentum, eps,
                          at::globalContext().userEnabledCuDNN());
  return stock_activation(args.residual.defined() ? result.add(args.residual) : result, args.act);
}

}  // namespace

TORCH_LIBRARY(safe_ops, m) {
  m.def("relu(Tensor self) -> Tensor", &activation<Act::Relu>);
  m.def("relu_(Tensor(a!) self) -> Tensor(a!)", &activation_<Act::Relu>);
  m.def("leaky_relu(Tensor self, float negative_slope=0.01) -> Tensor", &activation<Act::Leaky, double>);
  m.def("leaky_relu_(Tensor(a!) self, float negative_slope=0.01) -> Tensor(a!)", &activation_<Act::Leaky, double>);
  m.def("hardtanh(Tensor self, float min_val, float max_val) -> Tensor", &activation<Act::Clamp, double, double>);
  m.def("hardtanh_(Tensor(a!) self, float min_val, float max_val) -> Tensor(a!)",
        &activation_<Act::Clamp, double, double>);
  m.def("silu(Tensor self) -> Tensor", &activation<Act::Silu>);
  m.def("silu_(Tensor(a!) self) -> Tensor(a!)", &activation_<Act::Silu>);
  m.def("hardswish(Tensor self) -> Tensor", &activation<Act::Hardswish>);
  m.def("hardswish_(Tensor(a!) self) -> Tensor(a!)", &activation_<Act::Hardswish>);
  m.def("add_(Tensor(a!) self, Tensor other, Scalar alpha=1) -> Tensor(a!)", &sum_<Act::None>);
  m.def("add_relu(Tensor self, Tensor other, Scalar alpha=1) -> Tensor", &add_relu);
  m.def("add_relu_(Tensor(a!) self, Tensor other, Scalar alpha=1) -> Tensor(a!)", &sum_<Act::Relu>);
  m.def(
      "batch_norm_act(Tensor input, Tensor(a!)? running_mean, Tensor(b!)? running_var, Tensor? weight, Tensor? bias, "
      "bool training, float momentum, float eps, Tensor? residual=None, str activation='relu', float a=0, float b=0) "
      "-> Tensor",
      &batch_norm_act);
}

}  // namespace safe_ops::ops
