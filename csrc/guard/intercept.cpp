#include "intercept.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/add_ops.h>
#include <ATen/ops/batch_norm_ops.h>
#include <ATen/ops/hardswish_ops.h>
#include <ATen/ops/hardtanh_ops.h>
#include <ATen/ops/leaky_relu_ops.h>
#include <ATen/ops/relu_ops.h>
#include <ATen/ops/silu_ops.h>
#include <torch/library.h>

#include "../autograd/function.h"
#include "../autograd/in_place.h"
#include "../ops/ops.h"

namespace safe_ops::guard {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;
using c10::Scalar;
using ops::Write;

// Stock registers its autograd kernels for all back ends at once, and ours take the CPU's and CUDA's entries.
// The entry for "other" back ends still leads to stock's, which goes on by the tensors' real back end.
DispatchKeySet to_stock(DispatchKeySet keys) {
  return (keys & c10::after_autograd_keyset).add(DispatchKey::AutogradOther);
}

template <class Register>
bool register_in_front(Register add_kernels) {
  for (const auto key : {DispatchKey::AutogradCPU, DispatchKey::AutogradCUDA}) {
    add_kernels(*new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__));
  }
  return true;
}

const Tensor& first_argument(const c10::OperatorHandle& op, const torch::jit::Stack& stack) {
  return (stack.end() - op.schema().arguments().size())->toTensor();
}

// An operator that bumps the version but may take no mutable pointer: it changes the shape, or its index is empty.
void reshape(const c10::OperatorHandle& op, DispatchKeySet keys, torch::jit::Stack* stack) {
  const Tensor self = first_argument(op, *stack);
  if (!is_plain(self) || self.is_inference()) return op.redispatchBoxed(to_stock(keys), stack);
  autograd::Rescue::before_reshape(self);
  const uint32_t before = self._version();
  op.redispatchBoxed(to_stock(keys), stack);
  saved::excuse(self.storage().unsafeGetStorageImpl(), before, self._version());
}

// A resize or a set_ may move the memory without calling back, and a lazy clone needs the callback for itself.
void take_over(const c10::OperatorHandle& op, DispatchKeySet keys, torch::jit::Stack* stack) {
  if (const Tensor& self = first_argument(op, *stack); is_plain(self)) {
    autograd::Rescue::before_reshape(self);
    saved::release_callback(self);
  }
  op.redispatchBoxed(to_stock(keys), stack);
}

bool routing() {
  const saved::Scope* scope = saved::current_scope();
  return scope && scope->route;
}

template <class Op, Act kind, class... Bounds>
Tensor activation(DispatchKeySet keys, const Tensor& self, const Bounds&... bounds) {
  if (routing() && autograd::records(self) && !(bounds.isComplex() || ...)) {
    Tensor result = ops::activate(self, {kind, bounds.toDouble()...}, Write::None);
    if (result.defined()) return result;
  }
  return Op::redispatch(to_stock(keys), self, bounds...);
}

template <class Op, Act kind, class... Bounds>
Tensor& activation_(DispatchKeySet keys, Tensor& self, const Bounds&... bounds) {
  if (routing() && autograd::records(self) && !(bounds.isComplex() || ...)) {
    if (ops::activate(self, {kind, bounds.toDouble()...}, Write::InPlace).defined()) return self;
    autograd::unlock_hooked_view(self);
  }
  return Op::redispatch(to_stock(keys), self, bounds...);
}

bool routes_add(const Tensor& self, const Tensor& other, const Scalar& alpha) {
  return !alpha.isComplex() && !alpha.isBoolean() && ops::operands_match(self, other);
}

// Stock's add keeps nothing, so ours is of use only to carry a recipe on.
Tensor add(DispatchKeySet keys, const Tensor& self, const Tensor& other, const Scalar& alpha) {
  if (saved::recomputing() && autograd::records(self, other) && routes_add(self, other, alpha) &&
      (saved::Tag::on(self) || saved::Tag::on(other))) {
    Tensor result = ops::add(self, other, alpha, {}, Write::None);
    if (result.defined()) return result;
  }
  return at::_ops::add_Tensor::redispatch(to_stock(keys), self, other, alpha);
}

Tensor& add_(DispatchKeySet keys, Tensor& self, const Tensor& other, const Scalar& alpha) {
  if (routing() && autograd::records(self, other)) {
    if (routes_add(self, other, alpha) && ops::add(self, other, alpha, {}, Write::InPlace).defined()) return self;
    autograd::unlock_hooked_view(self);
  }
  return at::_ops::add__Tensor::redispatch(to_stock(keys), self, other, alpha);
}

using Optional = const std::optional<Tensor>&;

Tensor batch_norm(DispatchKeySet keys, const Tensor& input, Optional weight, Optional bias, Optional running_mean,
                  Optional running_var, bool training, double momentum, double eps, bool cudnn) {
  std::optional<Tensor> mean = running_mean, variance = running_var;
  if (routing()) {
    const auto given = [](Optional tensor) { return tensor.value_or(Tensor()); };
    Tensor result = ops::batch_norm(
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

void intercept_reshapes() {
  [[maybe_unused]] static const bool done = register_in_front([](torch::Library& m) {
    for (const char* name :
         {"as_strided_", "squeeze_", "squeeze_.dim", "squeeze_.dims", "t_", "transpose_", "unsqueeze_", "index_add_",
          "index_copy_", "index_put_", "scatter_.src", "scatter_.value", "scatter_add_", "scatter_reduce_.two"}) {
      m.impl(name, torch::CppFunction::makeFromBoxedFunction<&reshape>());
    }
    for (const char* name : {"_lazy_clone", "resize_", "resize_as_", "set_", "set_.source_Storage",
                             "set_.source_Storage_storage_offset", "set_.source_Tensor"}) {
      m.impl(name, torch::CppFunction::makeFromBoxedFunction<&take_over>());
    }
  });
}

void intercept_ops() {
  namespace aten = at::_ops;
  [[maybe_unused]] static const bool done = register_in_front([](torch::Library& m) {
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
    m.impl("add.Tensor", &add);
    m.impl("add_.Tensor", &add_);
    m.impl("batch_norm", &batch_norm);
  });
}

}  // namespace safe_ops::guard
