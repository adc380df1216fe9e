// Choosing the form in which a tensor is kept, by the saved-tensor hooks in force.
#pragma once

#include "../compat.h"
#include "loan.h"
#include "recipe.h"

namespace safe_ops::saved {

// The settings of guard(), patch() or a converted model, while its hooks are the innermost ones.
struct Scope {
  bool route = false;      // stock operators go to ours
  bool recompute = false;  // recipes stand in for saved tensors
};

// The scope that a pack hook stands for, or null for someone else's. Defined beside the hooks.
const Scope* scope_of(PyObject* pack_hook);

inline const Scope* current_scope() {
  PyObject* hook = compat::top_pack_hook();
  return hook ? scope_of(hook) : nullptr;
}

// A checkpoint's replay must save what its forward pass saved, so under other hooks nothing may depend on
// what else is alive: no routing, recipes or merging of nodes.
inline bool under_other_hooks() {
  PyObject* hook = compat::top_pack_hook();
  return hook && !scope_of(hook);
}

inline bool recomputing() {
  const Scope* scope = current_scope();
  return scope && scope->recompute;
}

// One tensor that one of our autograd nodes keeps. It has no history: the node's edges supply that.
class Kept {
 public:
  Kept() = default;

  // A tensor that other code can reach and overwrite.
  static Kept shared(const Tensor& tensor) {
    Kept kept;
    if (under_other_hooks()) {
      kept.hooked_.emplace(kept.loan_.lend(alias_of(tensor)), /*is_output=*/false);
    } else if (!recomputing() || !(kept.value_ = Tag::substitute(tensor))) {
      kept.value_ = Watch::make_exact(tensor);
    }
    return kept;
  }

  // A mask or constants that nothing else can reach. It must be filled already: hooks may copy it.
  static Kept owned(const Tensor& tensor) {
    Kept kept;
    if (tensor.defined() && under_other_hooks()) {
      kept.hooked_.emplace(tensor, /*is_output=*/false);
    } else {
      kept.owned_ = tensor;
    }
    return kept;
  }

  // Undefined if nothing is kept. Hooks may give it back with other strides.
  Tensor get() const {
    if (hooked_) return loan_.redeem(hooked_->unpack());
    return value_ ? value_->get() : owned_;
  }

  const std::shared_ptr<Value>& value() const { return value_; }

 private:
  std::shared_ptr<Value> value_;
  Tensor owned_;
  std::optional<torch::autograd::SavedVariable> hooked_;
  Loan loan_;
};

}  // namespace safe_ops::saved
