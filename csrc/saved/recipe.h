// Recipes: how to compute a tensor again, bit for bit, from values that backward keeps anyway.
//
// A recipe refers to its ingredients weakly, so it never keeps memory alive until a consumer saves it. It
// travels on a tag, which is sealed to the tensor's storage and lapses at the first mutable access.
#pragma once

#include <mutex>

#include "../launch/launch.h"
#include "watch.h"

namespace safe_ops::saved {

class Recipe {
 public:
  Recipe() = default;  // no recipe; whatever is built on it is none either
  explicit Recipe(const std::shared_ptr<Value>& x, Tensor constants = {});

  // From a tensor's tag, or from a watch on it.
  static Recipe of(const Tensor& tensor);

  Recipe then(const Activation& act) const;
  Recipe plus(const Recipe& other) const;
  explicit operator bool() const { return !steps_.empty(); }

 private:
  friend class Rebuilt;

  // As a Stage: each step takes the one before it as its residual.
  struct Step {
    std::weak_ptr<Value> x;
    Tensor constants;
    Activation act = {};
    bool activate_first = false;
  };

  int cost() const;  // more than kMaxStages once an ingredient is gone

  std::vector<Step> steps_;
};

// Marks a tensor as holding just what one of our ops wrote. The op's autograd node owns it.
class Tag {
 public:
  static std::shared_ptr<Tag> attach(const Tensor& tensor, Recipe recipe);
  static std::shared_ptr<Tag> on(const Tensor& tensor);  // null unless `tensor` is the whole tagged tensor

  // What can be saved in place of a tagged tensor or a view of it, or null.
  static std::shared_ptr<Value> substitute(const Tensor& tensor);

 private:
  friend class Recipe;

  Layout layout_;
  Recipe recipe_;
  std::optional<Seal> seal_;
  std::mutex mutex_;
  std::weak_ptr<class Rebuilt> rebuilt_;
};

}  // namespace safe_ops::saved
