#include "function.h"

#include <torch/csrc/autograd/graph_task.h>

#include "../recompute/ledger.h"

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
  recompute::Ledger::before_node();
  if (scope_) saved::host.reopen(*scope_);
  for (const auto& claim : claims_) claim->check();
  const bool has_any = std::any_of(gradients.begin(), gradients.end(), [](const Tensor& dy) { return dy.defined(); });
  return has_any ? backward(gradients) : backward_of_nothing();
}

Tensor with_history(const Tensor& tensor, const torch::autograd::Edge& edge) {
  if (!tensor.defined() || !edge.is_valid()) return tensor;
  Tensor variable = torch::autograd::make_variable(tensor, edge);
  torch::autograd::impl::set_version_counter(variable, torch::autograd::impl::version_counter(tensor));
  return variable;
}

bool runs_unobserved(const compat::NodePtr& node, int64_t edges) {
  if (int64_t(node.use_count()) != edges || compat::has_hooks(*node) || !node->retains_grad_hooks().empty())
    return false;
  const auto& plan = *torch::autograd::get_current_graph_task_exec_info();
  const auto found = plan.find(node.get());
  return plan.empty() || (found != plan.end() && found->second.needed_ && !found->second.captures_);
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
