#include "routing.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/add_ops.h>
#include <ATen/ops/batch_norm_ops.h>
#include <ATen/ops/hardswish_ops.h>
#include <ATen/ops/hardtanh_ops.h>
#include <ATen/ops/leaky_relu_ops.h>
#include <ATen/ops/relu_ops.h>
#include <ATen/ops/silu_ops.h>

#include "../autograd/function.h"
#include "../autograd/hooked_view.h"
#include "../autograd/in_front.h"
#include "ops.h"

namespace safe_ops::ops {
namespace {

using autograd::to_stock;
using c10::DispatchKeySet;
using c10::Scalar;

bool routing() {
  const saved::Scope* scope = saved::current_scope();
  return scope && scope->route;
}

template <class Op, Act kind, class... Bounds>
Tensor activation(DispatchKeySet keys, const Tensor& self, const Bounds&... bounds) {
  if (routing() && autograd::records(self) && !(bounds.isComplex() || ...)) {
    Tensor result = activate(self, {kind, bounds.toDouble()...}, Write::None);
    if (result.defined()) return result;
  }
  return Op::redispatch(to_stock(keys), self, bounds...);
}

template <class Op, Act kind, class... Bounds>
Tensor& activation_(DispatchKeySet keys, Tensor& self, const Bounds&... bounds) {
  if (routing() && autograd::records(self) && !(bounds.isComplex() || ...)) {
    if (activate(self, {kind, bounds.toDouble()...}, Write::InPlace).defined()) return self;
    autograd::unlock_hooked_view(self);
  }
  return Op::redispatch(to_stock(keys), self, bounds...);
}

bool routes_add(const Tensor& self, const Tensor& other, const Scalar& alpha) {
  return !alpha.isComplex() && !alpha.isBoolean() && operands_match(self, other);
}

// Stock's add keeps nothing, so ours is of use only to carry a recipe on.
Tensor routed_add(DispatchKeySet keys, const Tensor& self, const Tensor& other, const Scalar& alpha) {
  if (saved::recomputing() && autograd::records(self, other) && routes_add(self, other, alpha) &&
      (saved::Tag::on(self) || saved::Tag::on(other))) {
    Tensor result = add(self, other, alpha, {}, Write::None);
    if (result.defined()) return result;
  }
  return at::_ops::add_Tensor::redispatch(to_stock(keys), self, other, alpha);
}

Tensor& routed_add_(DispatchKeySet keys, Tensor& self, const Tensor& other, const Scalar& alpha) {
  if (routing() && autograd::records(self, other)) {
    if (routes_add(self, other, alpha) && add(self, other, alpha, {}, Write::InPlace).defined()) return self;
    autograd::unlock_hooked_view(self);
  }
  return at::_ops::add__Tensor::redispatch(to_stock(keys), self, other, alpha);
}

Tensor routed_batch_norm(DispatchKeySet keys, const Tensor& input, Optional weight, Optional bias,
                         Optional running_mean, Optional running_var, bool training, double momentum, double eps,
                         bool cudnn) {
  std::optional<Tensor> mean = running_mean, variance = running_var;
  if (routing()) {
    Tensor result = batch_norm(
        input, {given(mean), given(variance), given(weight), given(bias), training, momentum, eps}, Write::None);
    if (result.defined()) return result;
    // Stock saves the running statistics, and a later training call updates them with no version bump.
    for (auto* statistic : {&mean, &variance}) {
      const bool saved = !training && autograd::records(input, given(weight)) && given(*statistic).defined();
      if (saved && is_plain(**statistic) && !(*statistic)->requires_grad()) *statistic = (*statistic)->clone();
    }
  }
  return at::_ops::batch_norm::redispatch(to_stock(keys), input, weight, bias, mean, variance, training, momentum, eps,
                                          cudnn);
}

}  // namespace

void route_stock_ops() {
  namespace aten = at::_ops;
  [[maybe_unused]] static const bool done = autograd::register_in_front([](torch::Library& m) {
    m.impl("relu", &activation<aten::relu, Act::Relu>);
    m.impl("relu_", &activation_<aten::relu_, Act::Relu>);
    m.impl("leaky_relu", &activation<aten::leaky_relu, Act::Leaky, Scalar>);
    m.impl("leaky_relu_", &activation_<aten::leaky_relu_, Act::Leaky, Scalar>);
    m.impl("hardtanh", &activation<aten::hardtanh, Act::Clamp, Scalar, Scalar>);
    m.impl("hardtanh_", &activation_<aten::hardtanh_, Act::Clamp, Scalar, Scalar>);
    m.impl("silu", &activation<aten::silu, Act::Silu>);
    m.impl("silu_", &activation_<aten::silu_, Act::Silu>);
    m.impl("hardswish", &activation<aten::hardswish, Act::Hardswish>);
    m.impl("hardswish_", &activation_<aten::hardswish_, Act::Hardswish>);
    m.impl("add.Tensor", &routed_add);
    m.impl("add_.Tensor", &routed_add_);
    m.impl("batch_norm", &routed_batch_norm);
  });
}

}  // namespace safe_ops::ops
