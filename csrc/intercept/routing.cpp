// Sends stock's activations, adds and norms to our ops while the current scope asks for that.
#include <ATen/core/Tensor.h>
#include <ATen/ops/add_ops.h>
#include <ATen/ops/batch_norm_ops.h>
#include <ATen/ops/group_norm_ops.h>
#include <ATen/ops/instance_norm_ops.h>

#include "../autograd/function.h"
#include "../autograd/overwrite.h"
#include "../ops/ops.h"
#include "../ops/stock.h"
#include "../recompute/stages.h"
#include "in_front.h"
#include "intercept.h"

namespace safe_ops::intercept {
namespace {

using c10::DispatchKeySet;
using c10::Scalar;
using saved::routing;
using namespace ops;

bool routes_activation(const Tensor& self) {
  const saved::Scope* scope = saved::current_scope();
  return scope && scope->route && (scope->converted || autograd::records(self));
}

// A converted model may begin with an in-place activation, whose input an op outside the scope has saved.
Write write_to(const Tensor& self) {
  if (!saved::scope_has(&saved::Scope::converted) || !is_ordinary(self)) return Write::InPlace;
  const auto& history = saved::root_of(self).grad_fn();
  return history && history->sequence_nr() < saved::scope_began_at ? Write::SparingRouted : Write::InPlace;
}

template <Act kind, class... Arguments>
Tensor activation(DispatchKeySet keys, const Tensor& self, Arguments... arguments) {
  if (const auto act = routes_activation(self) ? from_stock<kind>(arguments...) : std::nullopt) {
    Tensor result = activate(self, *act, Write::None);
    if (result.defined()) return result;
  }
  static const auto op = stock_operator(kind, /*in_place=*/false).typed<Tensor(const Tensor&, Arguments...)>();
  return op.redispatch(to_stock(keys), self, arguments...);
}

template <Act kind, class... Arguments>
Tensor& activation_(DispatchKeySet keys, Tensor& self, Arguments... arguments) {
  if (const auto act = routes_activation(self) ? from_stock<kind>(arguments...) : std::nullopt) {
    if (activate(self, *act, write_to(self)).defined()) return self;
  }
  static const auto op = stock_operator(kind, /*in_place=*/true).typed<Tensor&(Tensor&, Arguments...)>();
  autograd::Overwrite write(self, autograd::records(self), /*by_our_op=*/false);
  op.redispatch(to_stock(keys), self, arguments...);
  write.recorded(self);
  return self;
}

template <Act kind, class... Arguments>
void route_activation([[maybe_unused]] torch::Library& m, const std::string& name, Types<Arguments...>) {
  if constexpr (operator_of(kind) == kind) {
    m.impl(name.c_str(), &activation<kind, Arguments...>);
    m.impl((name + "_").c_str(), &activation_<kind, Arguments...>);
  }
}

bool routes_add(const Tensor& self, const Tensor& other, const Scalar& alpha) {
  return !alpha.isComplex() && !alpha.isBoolean() && operands_match(self, other);
}

// Stock's add keeps nothing, so ours is of use only to extend the stages of one of ours.
Tensor routed_add(DispatchKeySet keys, const Tensor& self, const Tensor& other, const Scalar& alpha) {
  if (saved::recomputing() && autograd::records(self, other) && routes_add(self, other, alpha) &&
      (recompute::Stages::are_on(self) || recompute::Stages::are_on(other))) {
    Tensor result = add(self, other, alpha, {}, Write::None);
    if (result.defined()) return result;
  }
  return at::_ops::add_Tensor::redispatch(to_stock(keys), self, other, alpha);
}

Tensor& routed_add_(DispatchKeySet keys, Tensor& self, const Tensor& other, const Scalar& alpha) {
  if (routing() && autograd::records(self, other)) {
    if (routes_add(self, other, alpha) && add(self, other, alpha, {}, Write::InPlace).defined()) return self;
  }
  autograd::Overwrite write(self, autograd::records(self, other), /*by_our_op=*/false);
  at::_ops::add__Tensor::redispatch(to_stock(keys), self, other, alpha);
  write.recorded(self);
  return self;
}

// The norms are routed in front of autograd, and again below it for inference mode, which skips that kernel.
enum class Place { InFront, Below };

bool routes_norm(Place place) {
  if (place == Place::InFront) return routing();
  return c10::InferenceMode::is_enabled() && saved::scope_has(&saved::Scope::converted);
}

DispatchKeySet onward(Place place, DispatchKeySet keys) {
  return place == Place::InFront ? to_stock(keys) : to_backend(keys);
}

template <Place place>
Tensor routed_batch_norm(DispatchKeySet keys, const Tensor& input, Optional weight, Optional bias,
                         Optional running_mean, Optional running_var, bool training, double momentum, double eps,
                         bool cudnn) {
  std::optional<Tensor> mean = running_mean, variance = running_var;
  if (routes_norm(place)) {
    Tensor result = batch_norm(
        input, {given(mean), given(variance), given(weight), given(bias), training, momentum, eps}, Write::None);
    if (result.defined()) return result;
    // Stock saves the running statistics, and a later training call updates them with no version bump.
    for (auto* statistic : {&mean, &variance}) {
      const bool saved = !training && autograd::records(input, given(weight)) && given(*statistic).defined();
      if (saved && is_ordinary(**statistic) && !(*statistic)->requires_grad()) *statistic = (*statistic)->clone();
    }
  }
  return at::_ops::batch_norm::redispatch(onward(place, keys), input, weight, bias, mean, variance, training, momentum,
                                          eps, cudnn);
}

template <Place place>
Tensor routed_instance_norm(DispatchKeySet keys, const Tensor& input, Optional weight, Optional bias, Optional mean,
                            Optional variance, bool training, double momentum, double eps, bool cudnn) {
  if (routes_norm(place)) {
    Tensor result =
        instance_norm(input, {given(mean), given(variance), given(weight), given(bias), training, momentum, eps});
    if (result.defined()) return result;
  }
  return at::_ops::instance_norm::redispatch(onward(place, keys), input, weight, bias, mean, variance, training,
                                             momentum, eps, cudnn);
}

template <Place place>
Tensor routed_group_norm(DispatchKeySet keys, const Tensor& input, int64_t groups, Optional weight, Optional bias,
                         double eps, bool cudnn) {
  if (routes_norm(place)) {
    Tensor result = group_norm(input, groups, {{}, {}, given(weight), given(bias), /*training=*/true, 0, eps});
    if (result.defined()) return result;
  }
  return at::_ops::group_norm::redispatch(onward(place, keys), input, groups, weight, bias, eps, cudnn);
}

template <Place place>
void route_norms(torch::Library& m) {
  m.impl("batch_norm", &routed_batch_norm<place>);
  m.impl("instance_norm", &routed_instance_norm<place>);
  m.impl("group_norm", &routed_group_norm<place>);
}

}  // namespace

void route_stock_ops() {
  route_norms<Place::Below>(below_autograd());
  register_in_front([](torch::Library& m) {
#define SAFE_OPS_ROW(kind, name, count, ...) \
  route_activation<Act::kind>(m, name, stock_arguments<Act::kind>(std::make_index_sequence<count>()));
    SAFE_OPS_ACTIVATIONS(SAFE_OPS_ROW)
#undef SAFE_OPS_ROW
    m.impl("add.Tensor", &routed_add);
    m.impl("add_.Tensor", &routed_add_);
    route_norms<Place::InFront>(m);
  });
}

}  // namespace safe_ops::intercept
