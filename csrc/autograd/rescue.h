// Sparing a stock op that saved the tensor which one of our in-place ops is about to overwrite.
//
// The saver cannot be reached from the tensor, but its reference shows in the use counts. The old values are
// then kept, and handed to it during backward, when the whole graph is known. A false alarm costs a copy.
#pragma once

#include "../compat.h"

namespace safe_ops::autograd {

class Rescue {
 public:
  Rescue() = default;

  // Call before the write, holding no reference to `target` beyond its Python object's.
  explicit Rescue(const at::Tensor& target);

  // Call once the write is in the history of `target`.
  void attach(const at::Tensor& target);

  // Call before any tensor changes its shape in place.
  static void before_reshape(const at::Tensor& tensor);

 private:
  at::Tensor old_;
  uint32_t version_ = 0;
};

// The tensors that a stock or Python node has saved. Only its Python object lists them, so the bindings define it.
std::vector<torch::autograd::SavedVariable*> saved_variables_of(torch::autograd::Node& node);

}  // namespace safe_ops::autograd
