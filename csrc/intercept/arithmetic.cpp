// Gives stock's arithmetic on large tensors our nodes, whose backward passes can be fused: see autograd/pointwise.h.
// Stock's kernels still compute the results.
#include "../autograd/arithmetic.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/_prelu_kernel_ops.h>
#include <ATen/ops/_to_copy_ops.h>
#include <ATen/ops/add_ops.h>
#include <ATen/ops/div_ops.h>
#include <ATen/ops/mean_ops.h>
#include <ATen/ops/mul_ops.h>
#include <ATen/ops/neg_ops.h>
#include <ATen/ops/pow_ops.h>
#include <ATen/ops/rsqrt_ops.h>
#include <ATen/ops/sigmoid_ops.h>
#include <ATen/ops/sqrt_ops.h>
#include <ATen/ops/sub_ops.h>
#include <ATen/ops/sum_ops.h>
#include <ATen/ops/tanh_ops.h>

#include "../recompute/replay.h"
#include "in_front.h"

namespace safe_ops::intercept {
namespace {

using autograd::ArithmeticBackward;
using c10::DispatchKeySet;
using c10::Scalar;
using recompute::Operation;

bool suits_node(const Tensor& tensor, c10::Device device) {
  return is_ordinary(tensor) && is_loadable(tensor.scalar_type()) && tensor.device() == device && tensor.numel() > 0 &&
         !tensor.is_inference() && !tensor._fw_grad(0).defined() &&
         !tensor.unsafeGetTensorImpl()->is_wrapped_number() && has_programs(device, tensor.dim());
}

// An operator whose derivative is worth fusing begins a chain. Any other only goes on with one.
bool joins_chain(const Tensor& tensor, bool may_begin) {
  if (!tensor.defined() || !is_ordinary(tensor)) return false;
  if (may_begin && recompute::is_large_enough_to_fuse(tensor)) return true;
  if (!tensor.requires_grad() || tensor.is_view()) return false;
  const compat::Node* node = tensor.grad_fn().get();
  return node && typeid(*node) == typeid(ArithmeticBackward);
}

bool takes_call(const Tensor& self, const Tensor& other, bool may_begin) {
  const saved::Scope* scope = autograd::records(self, other) ? saved::current_scope() : nullptr;
  if (!scope || !scope->route || scope->delegated) return false;
  return (joins_chain(self, may_begin) || joins_chain(other, may_begin)) && !is_intercepted() &&
         is_fusable(self.scalar_type()) && suits_node(self, self.device()) &&
         (!other.defined() || suits_node(other, self.device()));
}

template <class Operator, class... Arguments>
Tensor route(bool takes, Operation operation, const Tensor& other, double number, DispatchKeySet keys,
             const Tensor& self, const Arguments&... arguments) {
  if (!takes) return Operator::redispatch(to_stock(keys), self, arguments...);
  const compat::NodePtr node = compat::make_node<ArithmeticBackward>(operation, self, other, number);
  Tensor result = [&] {
    const at::AutoDispatchBelowADInplaceOrView below;
    return Operator::redispatch(keys & c10::after_autograd_keyset, self, arguments...);
  }();
  ArithmeticBackward::record(node, result);
  return result;
}

template <class Operator, Operation operation, bool may_begin>
Tensor unary(DispatchKeySet keys, const Tensor& self) {
  return route<Operator>(takes_call(self, {}, may_begin), operation, {}, 0, keys, self);
}

template <class Operator, Operation operation, class... Alpha>
Tensor binary(DispatchKeySet keys, const Tensor& self, const Tensor& other, const Alpha&... alpha) {
  const Tensor none;
  const bool has_number = is_ordinary(other) && recompute::is_number(other);
  const bool takes = (is_one(alpha) && ...) && takes_call(self, has_number ? none : other, sizeof...(alpha) == 0);
  const double number = takes && has_number ? recompute::number_in(other).toDouble() : 0;
  return route<Operator>(takes, operation, other, number, keys, self, other, alpha...);
}

Tensor power(DispatchKeySet keys, const Tensor& self, const Scalar& exponent) {
  const double number = is_real(exponent) ? exponent.toDouble() : 0;
  const bool takes = (number == 2 || number == 3) && takes_call(self, {}, /*may_begin=*/true);
  return route<at::_ops::pow_Tensor_Scalar>(takes, Operation::Power, {}, number, keys, self, exponent);
}

template <class Operator, Operation operation>
Tensor over_rows(DispatchKeySet keys, const Tensor& self, at::OptionalIntArrayRef dims, bool keepdim,
                 std::optional<c10::ScalarType> dtype) {
  const bool takes = keepdim && dims && dims->size() == 1 && (!dtype || is_fusable(*dtype)) &&
                     takes_call(self, {}, /*may_begin=*/true) && self.dim() > 1 &&
                     (dims->front() == -1 || dims->front() == self.dim() - 1);
  return route<Operator>(takes, operation, {}, takes ? self.size(-1) : 0, keys, self, dims, keepdim, dtype);
}

// A norm or an activation that is written by hand often begins by widening its input.
Tensor cast(DispatchKeySet keys, const Tensor& self, std::optional<c10::ScalarType> dtype,
            std::optional<c10::Layout> layout, std::optional<c10::Device> device, std::optional<bool> pins,
            bool non_blocking, std::optional<c10::MemoryFormat> format) {
  const bool takes = dtype && is_fusable(*dtype) && takes_call(self, {}, dtype == at::kFloat && !self.is_leaf()) &&
                     layout.value_or(at::kStrided) == at::kStrided && device.value_or(self.device()) == self.device();
  return route<at::_ops::_to_copy>(takes, Operation::Copy, {}, 0, keys, self, dtype, layout, device, pins, non_blocking,
                                   format);
}

// It lies below autograd, so that it serves every grad mode.
template <class Operator, Operation operation>
Tensor curve(DispatchKeySet keys, const Tensor& self) {
  if (!saved::routing_below() || !recompute::computes_curves_of(self))
    return Operator::redispatch(to_backend(keys), self);
  ProgramWriter program(Layout::for_pointwise(self));
  Tensor result = program.domain().empty();
  program.store(program.apply(recompute::curve_of(operation), {program.load(self)}), result);
  program.run();
  return result;
}

}  // namespace

Tensor add_in_chain(DispatchKeySet keys, const Tensor& self, const Tensor& other, const Scalar& alpha) {
  return binary<at::_ops::add_Tensor, Operation::Add>(keys, self, other, alpha);
}

void route_arithmetic(torch::Library& below) {
  namespace stock = at::_ops;
  below.impl("tanh", &curve<stock::tanh, Operation::Tanh>);
  below.impl("sigmoid", &curve<stock::sigmoid, Operation::Sigmoid>);
  register_in_front([](torch::Library& m) {
    m.impl("_to_copy", &cast);
    m.impl("neg", &unary<stock::neg, Operation::Negate, false>);
    m.impl("sub.Tensor", &binary<stock::sub_Tensor, Operation::Subtract, Scalar>);
    m.impl("mul.Tensor", &binary<stock::mul_Tensor, Operation::Multiply>);
    m.impl("div.Tensor", &binary<stock::div_Tensor, Operation::Divide>);
    m.impl("pow.Tensor_Scalar", &power);
    m.impl("tanh", &unary<stock::tanh, Operation::Tanh, true>);
    m.impl("sigmoid", &unary<stock::sigmoid, Operation::Sigmoid, true>);
    m.impl("sqrt", &unary<stock::sqrt, Operation::Sqrt, false>);
    m.impl("rsqrt", &unary<stock::rsqrt, Operation::Rsqrt, false>);
    m.impl("_prelu_kernel", &binary<stock::_prelu_kernel, Operation::Prelu>);
    m.impl("sum.dim_IntList", &over_rows<stock::sum_dim_IntList, Operation::Sum>);
    m.impl("mean.dim", &over_rows<stock::mean_dim, Operation::Mean>);
  });
}

}  // namespace safe_ops::intercept
