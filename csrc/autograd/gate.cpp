#include "gate.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/elu_backward.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/hardswish_backward.h>
#include <ATen/ops/leaky_relu_backward.h>
#include <ATen/ops/softplus.h>
#include <ATen/ops/threshold_backward.h>
#include <ATen/ops/zeros_like.h>

#include "../launch/families.h"

namespace safe_ops::autograd {
namespace {

using torch::autograd::Edge;

bool is_mask(const Tensor& evidence) {
  return evidence.scalar_type() == at::kByte;
}

bool suits_kernel(const Activation& act, const Layout& layout, const Tensor& dy) {
  return has_kernel(dy) && dy.scalar_type() == layout.scalar_type() && is_checked(dy, act.kind);
}

Tensor with_kernel(const Activation& act, const Layout& layout, const Tensor& evidence, const Tensor& dy) {
  const at::NoGradGuard unrecorded;
  // An output that tells has the input's sign.
  const Tensor read = is_mask(evidence) ? evidence.contiguous() : layout.conform(evidence);
  const Tensor gradient = layout.conform(dy), dx = layout.empty();
  Backward call{layout.dtype(), layout.flat()};
  call.dy = address(gradient);
  call.stage = {is_mask(read) ? nullptr : address(read), nullptr, act};
  call.mask = is_mask(read) ? read.const_data_ptr<uint8_t>() : nullptr;
  call.dx = dx.mutable_data_ptr();
  Launch(layout.device()).backward(call);
  return dx;
}

// `saved` leads to the tensor that stock's node would have read. Its second derivative is zero, rather than missing.
Tensor masked(const Activation& act, const Layout& layout, const Tensor& evidence, const Tensor& dy, const Edge& saved);

// A mask's gate is linear, and so is its own derivative. Edges: dy, and `saved`.
class MaskBackward final : public Function {
 public:
  MaskBackward(edge_list&& edges, const Activation& act, Layout layout, const Tensor& evidence)
      : Function(std::move(edges)),
        act_(act),
        layout_(std::move(layout)),
        evidence_(is_mask(evidence) ? Kept::owned(evidence) : Kept::shared(evidence)) {}

  std::string name() const override { return "SafeMaskBackward"; }

 private:
  variable_list backward(const variable_list& gradients) override {
    return {wanted(0) ? masked(act_, layout_, evidence_.get(), gradients[0], next_edge(1)) : Tensor(),
            wanted(1) ? at::zeros_like(gradients[0]) : Tensor()};
  }

  bool release() override {
    evidence_ = {};
    return true;
  }

  Activation act_;
  Layout layout_;
  Kept evidence_;
};

Tensor masked(const Activation& act, const Layout& layout, const Tensor& evidence, const Tensor& dy,
              const Edge& saved) {
  if (suits_kernel(act, layout, dy)) {
    Tensor dx = with_kernel(act, layout, evidence, dy);
    if (!at::GradMode::is_enabled() || !(dy.requires_grad() || saved.is_valid())) return dx;
    edge_list edges{torch::autograd::impl::gradient_edge(dy), saved};
    connect(compat::make_node<MaskBackward>(std::move(edges), act, layout, evidence), dx, /*overwritten=*/false);
    return dx;
  }
  const Tensor mask = mask_from(evidence, layout, act);
  const Tensor bits = mask.unsqueeze(1).bitwise_right_shift(at::arange(8, mask.options())).bitwise_and(1);
  Tensor passed = bits.to(dy.scalar_type()).as_strided(layout.sizes(), layout.strides());
  if (at::GradMode::is_enabled()) passed = with_history(passed, saved);
  return act.kind == Act::LeakyRelu ? at::leaky_relu_backward(dy, passed, act.a, /*self_is_result=*/false)
                                    : at::threshold_backward(dy, passed, 0);
}

}  // namespace

std::shared_ptr<recompute::Ref> mask_that_may_go(const Kept& mask, const Layout& layout, const Activation& act) {
  const bool output_tells = stock_saves_output(act.kind, /*in_place=*/true) && act.a >= 0;
  const bool is_worth_it = layout.numel() / 8 >= recompute::smallest_tagged / 4;
  return output_tells && is_worth_it && saved::recomputing() ? mask.ref() : nullptr;
}

Tensor mask_from(const Tensor& evidence, const Layout& layout, const Activation& act) {
  if (!evidence.defined()) return evidence;
  if (is_mask(evidence)) return evidence.contiguous();
  const Tensor x = layout.conform(evidence), unused = layout.empty(), bits = layout.empty_mask();
  Forward call{layout.dtype(), layout.flat()};
  call.stages[0] = {address(x), nullptr, act};
  call.y = unused.mutable_data_ptr();
  call.mask = bits.mutable_data_ptr<uint8_t>();
  Launch(layout.device()).forward(call);
  return bits;
}

Tensor gate(Function& node, const Activation& act, const Layout& layout, const Tensor& evidence, const Tensor& dy) {
  if (is_smooth(act.kind) && !at::GradMode::is_enabled() && suits_kernel(act, layout, dy))
    return with_kernel(act, layout, evidence, dy);
  const Tensor& input = evidence;
  switch (act.kind) {
    case Act::None:
      return dy;
    case Act::Relu:
    case Act::Hardtanh:
    case Act::LeakyRelu: {
      // After a write to a view, the node is run by another that wraps it, and must not be reached a second way.
      const bool is_input = node.mask_stands_for_input || torch::autograd::get_current_node().get() != &node;
      return masked(act, layout, evidence, dy, is_input ? node.next_edge(0) : Edge(node.getptr(), 0));
    }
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
