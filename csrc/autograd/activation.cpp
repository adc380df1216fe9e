#include "activation.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/hardswish_backward.h>
#include <ATen/ops/leaky_relu_backward.h>
#include <ATen/ops/threshold_backward.h>

namespace safe_ops::autograd {

const char* name_of(Act kind) {
  constexpr const char* names[] = {"", "Relu", "Hardtanh", "LeakyRelu", "Silu", "Hardswish"};
  return names[int(kind)];
}

Tensor differentiable_gate(Function& node, const Activation& act, const Layout& layout, const Tensor& mask,
                           const Tensor& input, const Tensor& dy) {
  if (has_mask(act.kind)) {
    const Tensor bits = mask.unsqueeze(1).bitwise_right_shift(at::arange(8, mask.options())).bitwise_and(1);
    Tensor passed = bits.to(dy.scalar_type()).as_strided(layout.sizes(), layout.strides());
    // It stands in for the output, so that second derivatives are zero, as on stock, rather than missing.
    if (at::GradMode::is_enabled())
      passed = torch::autograd::make_variable(passed, torch::autograd::Edge(node.getptr(), 0));
    return act.kind == Act::Leaky ? at::leaky_relu_backward(dy, passed, act.a, /*self_is_result=*/false)
                                  : at::threshold_backward(dy, passed, 0);
  }
  if (act.kind == Act::Silu) {
    const Tensor sigmoid = input.sigmoid();
    return dy.mul(sigmoid).mul(input.mul(sigmoid.neg().add(1)).add(1));
  }
  return act.kind == Act::Hardswish ? at::hardswish_backward(dy, input) : dy;
}

variable_list ActivationBackward::backward(const Tensor& dy, bool native) {
  if (act_.kind == Act::None) return {dy};
  const Tensor kept = kept_.get();
  const Tensor mask = has_mask(act_.kind) ? kept.contiguous() : Tensor();
  const Tensor input = has_mask(act_.kind) ? Tensor() : kept;
  if (!native) return {differentiable_gate(*this, act_, layout_, mask, with_history(input, 0), dy)};

  const Tensor x = layout_.conform(input), gradient = layout_.conform(dy), dx = layout_.empty();
  Backward call{layout_.dtype(), layout_.flat()};
  call.dy = address(gradient);
  call.stage = {address(x), nullptr, act_};
  call.mask = static_cast<const uint8_t*>(address(mask));
  call.dx = dx.mutable_data_ptr();
  Launch(layout_.device()).backward(call);
  return {dx};
}

bool ActivationBackward::release() {
  kept_ = {};
  return act_.kind != Act::None;
}

variable_list AddBackward::backward(const Tensor& dy, bool native) {
  const Tensor g = ActivationBackward::backward(dy, native)[0];
  return {wanted(0) ? g : Tensor(), !wanted(1) ? Tensor() : alpha_ == 1 ? g : g.mul(alpha_)};
}

}  // namespace safe_ops::autograd
