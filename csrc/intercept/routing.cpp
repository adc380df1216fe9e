// Sends stock's activations, adds, norms, max-pooling, upsampling and cross-entropy to our ops while the current scope
// asks for that.
//
// An op that may round otherwise than stock's is routed in every grad mode, so that a pass with gradients has the bits
// of one without.
#include <ATen/core/Tensor.h>
#include <ATen/ops/add_ops.h>
#include <ATen/ops/batch_norm_ops.h>
#include <ATen/ops/cross_entropy_loss_ops.h>
#include <ATen/ops/group_norm_ops.h>
#include <ATen/ops/instance_norm_ops.h>
#include <ATen/ops/max_pool2d_with_indices_ops.h>
#include <ATen/ops/nll_loss_nd_ops.h>
#include <ATen/ops/upsample_bilinear2d_ops.h>
#include <ATen/ops/upsample_trilinear3d_ops.h>

#include "../autograd/function.h"
#include "../autograd/overwrite.h"
#include "../ops/ops.h"
#include "../ops/stock.h"
#include "../recompute/operations.h"
#include "../recompute/stages.h"
#include "in_front.h"
#include "intercept.h"

namespace safe_ops::intercept {
namespace {

using c10::DispatchKeySet;
using c10::Scalar;
using saved::routing;
using namespace ops;

// A loss has nothing to gain if it is smaller than this in bytes, or if its classes take less than the numbers that
// ours has for each position.
constexpr int64_t kSmallestLoss = 1 << 16, kNarrowestLoss = 64;

// A converted model may begin with an in-place activation, whose input an op outside the scope has saved.
Write write_to(const Tensor& self) {
  if (!saved::scope_has(&saved::Scope::converted) || !is_ordinary(self)) return Write::InPlace;
  const auto& history = saved::root_of(self).grad_fn();
  return history && history->sequence_nr() < saved::this_thread().scope_began_at ? Write::SparingRouted
                                                                                 : Write::InPlace;
}

template <Act kind, class... Arguments>
Tensor activation(DispatchKeySet keys, const Tensor& self, Arguments... arguments) {
  if (const auto act = routing() ? from_stock<kind>(arguments...) : std::nullopt) {
    Tensor result = activate(self, *act, Write::None);
    if (result.defined()) return result;
  }
  static const auto op = stock_operator(kind, /*in_place=*/false).typed<Tensor(const Tensor&, Arguments...)>();
  return op.redispatch(to_stock(keys), self, arguments...);
}

template <Act kind, class... Arguments>
Tensor& activation_(DispatchKeySet keys, Tensor& self, Arguments... arguments) {
  if (const auto act = routing() ? from_stock<kind>(arguments...) : std::nullopt) {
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

// A plain sum has stock's bits, and so needs routing only when it is recorded.
bool routes_add(const Tensor& self, const Tensor& other, const Scalar& alpha) {
  return is_one(alpha) && operands_match(self, other);
}

// Stock's add keeps nothing, so ours is of use only to extend the stages of one of ours.
Tensor routed_add(DispatchKeySet keys, const Tensor& self, const Tensor& other, const Scalar& alpha) {
  if (saved::recomputing() && autograd::records(self, other) && routes_add(self, other, alpha) &&
      (recompute::Stages::are_on(self) || recompute::Stages::are_on(other))) {
    Tensor result = add(self, other, alpha, {}, Write::None);
    if (result.defined()) return result;
  }
  return add_in_chain(keys, self, other, alpha);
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

// Norms and activations are routed in front of autograd, and again below it for inference mode, which skips that
// kernel.
enum class Place { InFront, Below };

bool routes_at(Place place) {
  return (place == Place::InFront || c10::InferenceMode::is_enabled()) && routing();
}

DispatchKeySet onward(Place place, DispatchKeySet keys) {
  return place == Place::InFront ? to_stock(keys) : to_backend(keys);
}

template <Place place>
Tensor routed_batch_norm(DispatchKeySet keys, const Tensor& input, Optional weight, Optional bias,
                         Optional running_mean, Optional running_var, bool training, double momentum, double eps,
                         bool cudnn) {
  std::optional<Tensor> mean = running_mean, variance = running_var;
  if (routes_at(place)) {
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
  if (routes_at(place)) {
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
  if (routes_at(place)) {
    Tensor result = group_norm(input, groups, {{}, {}, given(weight), given(bias), /*training=*/true, 0, eps});
    if (result.defined()) return result;
  }
  return at::_ops::group_norm::redispatch(onward(place, keys), input, groups, weight, bias, eps, cudnn);
}

bool routes_loss(const Tensor& input) {
  return is_ordinary(input) && input.dim() > 1 && int64_t(input.nbytes()) >= kSmallestLoss &&
         input.size(1) * input.element_size() >= kNarrowestLoss;
}

template <Place place>
Tensor routed_cross_entropy(DispatchKeySet keys, const Tensor& input, const Tensor& target, Optional weight,
                            int64_t reduction, c10::SymInt ignored, double smoothing) {
  if (routes_at(place) && routes_loss(input) && !ignored.is_symbolic()) {
    Tensor result = cross_entropy(input, target, given(weight), reduction, ignored.expect_int(), smoothing);
    if (result.defined()) return result;
  }
  return at::_ops::cross_entropy_loss::redispatch(onward(place, keys), input, target, weight, reduction, ignored,
                                                  smoothing);
}

Tensor routed_nll_loss(DispatchKeySet keys, const Tensor& input, const Tensor& target, Optional weight,
                       int64_t reduction, c10::SymInt ignored) {
  if (routing() && routes_loss(input) && !ignored.is_symbolic()) {
    Tensor result = nll_loss(input, target, given(weight), reduction, ignored.expect_int());
    if (result.defined()) return result;
  }
  return at::_ops::nll_loss_nd::redispatch(to_stock(keys), input, target, weight, reduction, ignored);
}

std::tuple<Tensor, Tensor> routed_max_pool(DispatchKeySet keys, const Tensor& input, c10::IntArrayRef kernel,
                                           c10::IntArrayRef stride, c10::IntArrayRef padding, c10::IntArrayRef dilation,
                                           bool ceil_mode) {
  if (saved::routing_below() && is_ordinary(input) && recompute::is_large_enough_to_fuse(input)) {
    auto results = ops::max_pool2d(input, kernel, stride, padding, dilation, ceil_mode);
    if (std::get<0>(results).defined()) return results;
  }
  return at::_ops::max_pool2d_with_indices::redispatch(to_backend(keys), input, kernel, stride, padding, dilation,
                                                       ceil_mode);
}

template <class Operator, class... Scales>
Tensor routed_upsample(DispatchKeySet keys, const Tensor& input, c10::SymIntArrayRef sizes, bool align_corners,
                       Scales... scales) {
  if (const auto known = c10::asIntArrayRefSlowOpt(sizes); known && saved::routing_below()) {
    Tensor result = upsample(input, *known, align_corners, {scales...});
    if (result.defined()) return result;
  }
  return Operator::redispatch(to_backend(keys), input, sizes, align_corners, scales...);
}

template <Place place>
void route_composites(torch::Library& m) {
  m.impl("cross_entropy_loss", &routed_cross_entropy<place>);
  m.impl("batch_norm", &routed_batch_norm<place>);
  m.impl("instance_norm", &routed_instance_norm<place>);
  m.impl("group_norm", &routed_group_norm<place>);
}

template <Act kind, class... Arguments, size_t... each>
std::optional<Activation> from_stack(c10::ArrayRef<c10::IValue> values, Types<Arguments...>,
                                     std::index_sequence<each...>) {
  return from_stock<kind>(values[1 + each].to<std::decay_t<Arguments>>()...);
}

template <Act kind, class... Arguments>
std::optional<Activation> from_stack(c10::ArrayRef<c10::IValue> values, Types<Arguments...> types) {
  return from_stack<kind>(values, types, std::index_sequence_for<Arguments...>());
}

void activation_below(const c10::OperatorHandle& op, DispatchKeySet keys, torch::jit::Stack* stack) {
  if (!activate_in_inference(op, *stack)) op.redispatchBoxed(to_backend(keys), stack);
}

}  // namespace

bool activate_in_inference(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  if (!routes_at(Place::Below)) return false;
  const auto values = torch::jit::last(stack, op.schema().arguments().size());
  const bool in_place = op.schema().is_mutable();
  const std::string& called = op.operator_name().name;
  std::optional<Activation> act;
#define SAFE_OPS_ROW(kind, name, count, ...)                                            \
  if (is_smooth(Act::kind) && called == (in_place ? "aten::" name "_" : "aten::" name)) \
    act = from_stack<Act::kind>(values, stock_arguments<Act::kind>(std::make_index_sequence<count>()));
  SAFE_OPS_ACTIVATIONS(SAFE_OPS_ROW)
#undef SAFE_OPS_ROW
  if (!act) return false;
  Tensor result = activate(values[0].toTensor(), *act, in_place ? Write::InPlace : Write::None);
  if (!result.defined()) return false;
  torch::jit::drop(stack, values.size());
  stack.emplace_back(std::move(result));
  return true;
}

void route_stock_ops() {
  torch::Library& below = below_autograd();
  route_composites<Place::Below>(below);
  route_arithmetic(below);
  below.impl("max_pool2d_with_indices", &routed_max_pool);
  using Scale = std::optional<double>;
  below.impl("upsample_bilinear2d", &routed_upsample<at::_ops::upsample_bilinear2d, Scale, Scale>);
  below.impl("upsample_trilinear3d", &routed_upsample<at::_ops::upsample_trilinear3d, Scale, Scale, Scale>);
  // Below autograd, the in-place activations have the kernels for their rules.
  observe_cheap_ops(/*more=*/false, /*budget=*/false);
#define SAFE_OPS_ROW(kind, name, ...)                              \
  if (is_smooth(Act::kind) && operator_of(Act::kind) == Act::kind) \
    below.impl(name, torch::CppFunction::makeFromBoxedFunction<&activation_below>());
  SAFE_OPS_ACTIVATIONS(SAFE_OPS_ROW)
#undef SAFE_OPS_ROW
  register_in_front([](torch::Library& m) {
#define SAFE_OPS_ROW(kind, name, count, ...) \
  route_activation<Act::kind>(m, name, stock_arguments<Act::kind>(std::make_index_sequence<count>()));
    SAFE_OPS_ACTIVATIONS(SAFE_OPS_ROW)
#undef SAFE_OPS_ROW
    m.impl("nll_loss_nd", &routed_nll_loss);
    m.impl("add.Tensor", &routed_add);
    m.impl("add_.Tensor", &routed_add_);
    route_composites<Place::InFront>(m);
  });
}

}  // namespace safe_ops::intercept
