#include "activation.h"

#include <torch/csrc/autograd/graph_task.h>

#include "../launch/families.h"
#include "../launch/names.h"
#include "gate.h"

namespace safe_ops::autograd {

Chain Chain::below(const Tensor& tensor) {
  if (tensor.is_view() || saved::under_other_hooks()) return {};
  torch::autograd::Node* node = tensor.grad_fn().get();
  const auto* add = dynamic_cast<AddBackward*>(node);
  if (add && add->act_.kind != Act::None) return {};
  auto* norm = add ? add->chain_.norm : dynamic_cast<NormBackward*>(node);
  if (!norm || !norm->can_be_chained_to(tensor)) return {};
  return {norm, add != nullptr, add ? nullptr : norm->source_of(tensor)};
}

std::string ActivationBackward::name_with(bool add) const {
  return c10::str(chain_.norm ? chain_.norm->prefix() : "Safe", add ? "Add" : "", names_of(act_.kind).node, "Backward");
}

bool ActivationBackward::run_chain(const Tensor& dy, Tensor* gated) {
  if (!chain_.norm || !is_native(dy) || torch::autograd::get_current_node().get() != this) return false;
  if (!post_hooks().empty() || torch::autograd::AnomalyMode::is_enabled() || stream() != chain_.norm->stream()) {
    return false;
  }
  const compat::NodePtr& next = next_edge(0).function;
  if (!runs_unobserved(next) || (chain_.through_add && !runs_unobserved(next->next_edge(0).function))) return false;
  // Processes may differ in their hooks, so a collective must not overtake another node's.
  const uint64_t steps = sequence_nr() - chain_.norm->sequence_nr();
  if (chain_.norm->exchanges() && steps > (chain_.through_add ? 2 : 1)) return false;
  return chain_.norm->run_ahead(dy, act_, mask_from(kept_.get(), layout_, act_), gated);
}

Tensor ActivationBackward::gate(const Tensor& dy) {
  if (act_.kind == Act::None) return dy;
  if (has_mask(act_.kind))
    return autograd::gate(*this, act_, layout_, chain_.input ? chain_.input->mask(act_) : kept_.get(), dy);
  const Tensor input = chain_.input ? chain_.input->output() : kept_.get();
  return autograd::gate(*this, act_, layout_, at::GradMode::is_enabled() ? with_history(input, 0) : input, dy);
}

variable_list ActivationBackward::backward(const variable_list& gradients) {
  const Tensor& dy = gradients[0];
  Tensor gated;
  if (!run_chain(dy, chain_.through_add ? &gated : nullptr)) return {gate(dy)};
  return {chain_.through_add ? gated : chain_.norm->token()};
}

bool ActivationBackward::release() {
  kept_ = {};
  chain_.input.reset();
  return act_.kind != Act::None;
}

variable_list AddBackward::backward(const variable_list& gradients) {
  const Tensor& dy = gradients[0];
  Tensor g;
  if (act_.kind == Act::None || !run_chain(dy, &g)) g = gate(dy);
  const Tensor token = chain_.norm ? chain_.norm->token() : Tensor();
  return {!wanted(0) ? Tensor() : token.defined() ? token : g, !wanted(1) ? Tensor() : alpha_ == 1 ? g : g.mul(alpha_)};
}

}  // namespace safe_ops::autograd
