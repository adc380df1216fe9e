// The recipes of our own ops. A norm and the adds and activations after it are rebuilt by one kernel call.
#pragma once

#include "recipe.h"

namespace safe_ops::recompute {

// A recipe in the making. An empty one stands for no recipe, and whatever is built on it is none either.
class Stages {
 public:
  Stages() = default;

  static Stages normalizing(const Layout& layout, const Shape& shape, Ingredient x, const Tensor& constants);

  // For the present values of an operand, which `itself` describes. These are its own stages, if they can be extended.
  static Stages reading(const Layout& layout, const Tensor& operand, Ingredient itself);

  // Whether an op of ours wrote the tensor, so that another would extend its recipe at no cost.
  static bool are_on(const Tensor& tensor);

  Stages then(const Activation& act) &&;
  Stages plus(Stages other) &&;
  explicit operator bool() const { return !steps_.empty(); }

  // Null for no recipe.
  std::shared_ptr<Recipe> finish() &&;

 private:
  class Fused;

  // As a Stage: each step takes the one before it as its residual. Its ingredients are x, and then any constants.
  struct Step {
    Layout layout;  // the steps may see one run of memory in different shapes
    std::optional<Shape> normalizes = {};
    Activation act = {};
    bool activate_first = false;
  };

  void start_from_operand();
  std::optional<Shape> shape() const;  // if a step normalises

  std::vector<Step> steps_;
  std::vector<Ingredient> ingredients_;
  std::optional<std::pair<Layout, Ingredient>> operand_;  // while the steps are just those of an operand
};

}  // namespace safe_ops::recompute
