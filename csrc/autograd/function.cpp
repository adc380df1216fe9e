#include "function.h"

#include "../recompute/offers.h"

namespace safe_ops::autograd {

void Function::release_variables() {
  const std::lock_guard<std::mutex> lock(mutex_);
  released_ = release() || released_;
  claims_.clear();
}

void Function::claim(const Tensor& tensor) {
  if (saved::under_other_hooks()) return;
  if (auto made = saved::Claim::on(tensor)) claims_.push_back(std::move(made));
}

variable_list Function::apply(variable_list&& gradients) {
  const std::lock_guard<std::mutex> lock(mutex_);
  TORCH_CHECK(!released_, torch::autograd::ERR_BACKWARD_TWICE);
  recompute::enter_backward();
  for (const auto& claim : claims_) claim->check();
  const Tensor& dy = gradients[0];
  if (!dy.defined()) return variable_list(num_outputs());
  return backward(dy, !at::GradMode::is_enabled() && has_kernel(dy));
}

Tensor Function::with_history(const Tensor& tensor, size_t edge) const {
  if (!tensor.defined() || !next_edge(edge).is_valid()) return tensor;
  Tensor variable = torch::autograd::make_variable(tensor, next_edge(edge));
  torch::autograd::impl::set_version_counter(variable, torch::autograd::impl::version_counter(tensor));
  return variable;
}

void connect(const compat::NodePtr& node, const Tensor& output, bool overwritten) {
  torch::autograd::Edge edge(node, node->add_input_metadata(output));
  if (overwritten) {
    torch::autograd::impl::rebase_history(output, std::move(edge));
  } else {
    torch::autograd::impl::set_gradient_edge(output, std::move(edge));
  }
  compat::announce(output.is_view() ? output._base().grad_fn() : node);
}

}  // namespace safe_ops::autograd
