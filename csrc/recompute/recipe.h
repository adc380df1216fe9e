// Recipes: how to compute a tensor again, bit for bit, from its ingredients.
//
// A recipe keeps no memory alive. Whether it is used is the policy's decision, when something saves the tensor.
#pragma once

#include "../launch/layout.h"
#include "../saved/geometry.h"
#include "../saved/seal.h"
#include "../saved/value.h"

namespace safe_ops::recompute {

using saved::Value;
class Tag;

// A tensor that an op has read. There are up to three ways to get at its values later.
struct Ingredient {
  enum class Origin {
    Ordinary,   // an activation, an input or a buffer
    Parameter,  // so that keeping it costs nothing
    Private,    // we have made it for the recipe
    Unreliable  // it may change unseen
  };

  std::weak_ptr<Value> kept;          // the form in which the op's own node keeps it
  std::shared_ptr<saved::Seal> seal;  // its own memory, while that lives and is not written
  std::shared_ptr<Tag> tag;           // the recipe for its storage
  saved::Geometry geometry;
  Origin origin = Origin::Ordinary;
  saved::WeakTensor root = saved::no_tensor();  // the tensor, or the one that it is a view of
  saved::WeakTensor view = saved::no_tensor();  // the tensor, if it is a view
  bool requires_grad = false;

  // Call before anything writes to the tensor. `borrowed` counts the references to it that the op's call has.
  static Ingredient of(const Tensor& tensor, int64_t borrowed, const std::shared_ptr<Value>& kept = nullptr);

  // For the tensor that the op is about to overwrite.
  static Ingredient overwritten(const Tensor& tensor);

  // For a tensor that nothing else can reach. Hold it until the recipe has been offered.
  static Ingredient owned(const Tensor& tensor);

  bool is_unreliable() const { return origin == Origin::Unreliable; }
  bool is_lost() const { return !seal && !tag && kept.expired(); }
};

// Whether a tensor's memory may change or go with no call of the barrier, and so must not be relied on.
bool may_change_unseen(const Tensor& tensor);

struct Work {
  double moved = 0;  // the bytes that a plain copy would read and write in the same time
  double flops = 0;  // of convolutions and matrix products

  Work& operator+=(const Work& more) {
    moved += more.moved;
    flops += more.flops;
    return *this;
  }
};

class Recipe {
 public:
  virtual ~Recipe() = default;

  // `inputs` has each ingredient's values. One that nothing else refers to may be overwritten.
  virtual Tensor run(std::vector<Tensor>& inputs, const Layout& layout) const = 0;
  virtual std::string name() const = 0;

  std::vector<Ingredient> ingredients;
  Work work;
  bool only_casts = false;
  bool only_gathers = false;  // as `cat` does: its ingredients may well be gathered again, and then be shared

 protected:
  // Whether an input is a rebuilt tensor that this recipe alone reads, and that the result can take the place of.
  static bool is_spare(const Tensor& input, const Layout& layout);
};

}  // namespace safe_ops::recompute
