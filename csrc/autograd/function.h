// What our autograd Functions share. If one may overwrite a tensor, its edge 0 leads to that.
#pragma once

#include "../launch/launch.h"
#include "../saved/claim.h"
#include "kept.h"

namespace safe_ops::autograd {

using torch::autograd::edge_list;
using torch::autograd::variable_list;

// Whether an op on these tensors (some may be undefined) has to be recorded.
template <class... Tensors>
bool records(const Tensors&... tensors) {
  return at::GradMode::is_enabled() && ((tensors.defined() && tensors.requires_grad()) || ...) &&
         !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutogradFunctionality);
}

// A kept tensor, with the history that it had in the forward pass.
Tensor with_history(const Tensor& tensor, const torch::autograd::Edge& edge);

// Whether our kernels may compute from this gradient, with no more to be done.
inline bool is_native(const Tensor& dy) {
  return !at::GradMode::is_enabled() && has_kernel(dy);
}

class Function : public torch::autograd::Node {
 public:
  using Node::Node;

  void release_variables() final;

  Tensor with_history(const Tensor& tensor, size_t edge) const {
    return autograd::with_history(tensor, next_edge(edge));
  }

  // Call for each tensor that stock's node would have saved.
  void claim(const Tensor& tensor);

  bool mask_stands_for_input = false;  // in double backward, where stock's node would have saved its input

 protected:
  variable_list apply(variable_list&& gradients) final;

  // At least one of the gradients is defined.
  virtual variable_list backward(const variable_list& gradients) = 0;

  virtual variable_list backward_of_nothing() { return variable_list(num_outputs()); }

  // Frees what was kept, and says whether backward needs any of it.
  virtual bool release() = 0;

  bool wanted(size_t edge) const { return edge < num_outputs() && task_should_compute_output(edge); }

  bool released_ = false;

 private:
  const saved::Scope* scope_ = saved::recomputing() ? saved::current_scope() : nullptr;
  c10::SmallVector<std::shared_ptr<saved::Claim>, 2> claims_;
};

// Whether the running pass will execute a node, on the gradients from that many edges alone, and show them to no one.
bool runs_unobserved(const compat::NodePtr& node, int64_t edges = 1);

// Makes `node` the history of `output`, which is new or has just been overwritten.
void connect(const compat::NodePtr& node, const Tensor& output, bool overwritten);

}  // namespace safe_ops::autograd
