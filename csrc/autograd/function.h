// What our autograd Functions share. Each has one output, and its edge 0 leads to the tensor it may overwrite.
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

class Function : public torch::autograd::Node {
 public:
  using Node::Node;

  void release_variables() final;

  // A kept tensor, with the history it had in the forward pass.
  Tensor with_history(const Tensor& tensor, size_t edge) const;

  // Call for each tensor that stock's node would have saved.
  void claim(const Tensor& tensor);

  bool mask_stands_for_input = false;  // in double backward, where stock's node would have saved its input

 protected:
  variable_list apply(variable_list&& gradients) final;

  // With `native` unset the result must come from PyTorch's operators: it is to be differentiated again, or
  // dy is something that our kernels cannot read.
  virtual variable_list backward(const Tensor& dy, bool native) = 0;

  // Frees what was kept, and says whether backward needs any of it.
  virtual bool release() = 0;

  bool wanted(size_t edge) const { return edge < num_outputs() && task_should_compute_output(edge); }

  bool released_ = false;

 private:
  c10::SmallVector<std::shared_ptr<saved::Claim>, 2> claims_;
};

// Makes `node` the history of `output`, which is new or has just been overwritten.
void connect(const compat::NodePtr& node, const Tensor& output, bool overwritten);

}  // namespace safe_ops::autograd
