// What backward keeps in place of a live tensor: something that gives the forward pass's values back,
// whatever has been written since.
#pragma once

#include <ATen/core/Tensor.h>

namespace safe_ops::saved {

using at::Tensor;

class Value {
 public:
  virtual ~Value() = default;

  // For the node that saved it.
  virtual Tensor get() = 0;

  // For anyone else, such as a recipe that uses it as an ingredient.
  virtual Tensor peek() { return get(); }
};

// A tensor that no other code can reach.
class Owned final : public Value {
 public:
  explicit Owned(Tensor tensor) : tensor_(std::move(tensor)) {}
  Tensor get() override { return tensor_; }

 private:
  Tensor tensor_;
};

}  // namespace safe_ops::saved
