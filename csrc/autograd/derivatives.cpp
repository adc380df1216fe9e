#include "derivatives.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/elu_backward.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/hardswish_backward.h>
#include <ATen/ops/leaky_relu_backward.h>
#include <ATen/ops/softplus.h>
#include <ATen/ops/threshold_backward.h>

namespace safe_ops::autograd {
namespace {

// The mask's bits as ones and zeros. They stand in for what stock saves, so that second derivatives are zero, as on
// stock, rather than missing.
Tensor unpacked(Function& node, const Layout& layout, const Tensor& mask, c10::ScalarType dtype) {
  const Tensor bits = mask.unsqueeze(1).bitwise_right_shift(at::arange(8, mask.options())).bitwise_and(1);
  const Tensor passed = bits.to(dtype).as_strided(layout.sizes(), layout.strides());
  if (!at::GradMode::is_enabled()) return passed;
  // After a write to a view, the node is run by another that wraps it, and must not be reached a second way.
  if (node.mask_stands_for_input || torch::autograd::get_current_node().get() != &node)
    return node.with_history(passed, 0);
  return torch::autograd::make_variable(passed, torch::autograd::Edge(node.getptr(), 0));
}

}  // namespace

Tensor differentiable_gate(Function& node, const Activation& act, const Layout& layout, const Tensor& mask,
                           const Tensor& input, const Tensor& dy) {
  const Tensor passed = has_mask(act.kind) ? unpacked(node, layout, mask, dy.scalar_type()) : Tensor();
  switch (act.kind) {
    case Act::None:
      return dy;
    case Act::Relu:
    case Act::Hardtanh:
      return at::threshold_backward(dy, passed, 0);
    case Act::LeakyRelu:
      return at::leaky_relu_backward(dy, passed, act.a, /*self_is_result=*/false);
    case Act::Silu: {
      const Tensor sigmoid = input.sigmoid();
      return dy.mul(sigmoid).mul(input.mul(sigmoid.neg().add(1)).add(1));
    }
    case Act::Hardswish:
      return at::hardswish_backward(dy, input);
    case Act::Gelu:
      return at::gelu_backward(dy, input, "none");
    case Act::GeluTanh:
      return at::gelu_backward(dy, input, "tanh");
    case Act::Mish: {
      const Tensor gate = at::softplus(input, 1, /*threshold=*/40).tanh();
      return dy.mul(input.mul(input.sigmoid()).mul(gate.square().neg().add(1)).add(gate));
    }
    case Act::Elu: {
      Tensor x = input;
      if (act.b) {  // see reading_output
        const Tensor y = input.detach();
        x = node.with_history(y.where(y.gt(0), y.div(act.a).clamp_min(-1).log1p()), 0);
      }
      return at::elu_backward(dy, act.a, 1, 1, /*is_result=*/false, x);
    }
  }
  __builtin_unreachable();
}

}  // namespace safe_ops::autograd
