// Choosing the form in which a tensor is kept, by the saved-tensor hooks in force.
#pragma once

#include "../recompute/mask.h"
#include "../recompute/slot.h"
#include "../saved/loan.h"
#include "../saved/scope.h"

namespace safe_ops::autograd {

// One tensor that one of our autograd nodes keeps. It has no history: the node's edges supply that.
class Kept {
 public:
  Kept() = default;

  // A tensor that other code can reach and overwrite.
  static Kept shared(const Tensor& tensor) {
    Kept kept;
    if (saved::under_other_hooks()) {
      kept.hooked_.emplace(kept.loan_.lend(saved::alias_of(tensor)), /*is_output=*/false);
    } else {
      const auto slot = recompute::Slot::keep(tensor, saved::recomputing(), /*exact=*/true);
      kept.value_ = slot;
      kept.stored_ = slot->watch();
    }
    return kept;
  }

  // A mask or constants that nothing else can reach. It must be filled already: hooks may copy it.
  static Kept owned(const Tensor& tensor) {
    Kept kept;
    if (tensor.defined() && saved::under_other_hooks()) {
      kept.hooked_.emplace(tensor, /*is_output=*/false);
    } else if (tensor.defined()) {
      kept.stored_ = kept.value_ = std::make_shared<saved::Owned>(tensor);
    }
    return kept;
  }

  // The mask of an op whose output is in `layout`.
  static Kept mask(const Tensor& bits, const Layout& layout, const Activation& act) {
    Kept kept;
    if (saved::recomputing()) kept.value_ = kept.droppable_ = recompute::Mask::make(bits, layout, act);
    return kept.value_ ? std::move(kept) : owned(bits);
  }

  // Undefined if nothing is kept. Hooks may give it back with other strides.
  Tensor get() const {
    if (hooked_) return loan_.redeem(hooked_->unpack());
    return value_ ? value_->get() : Tensor();
  }

  // Likewise, for a node other than the one that kept it.
  Tensor peek() const { return value_ ? value_->peek() : get(); }

  // What holds the tensor's own memory for this node, if anything does. A recipe may start from it.
  std::shared_ptr<saved::Value> stored() const { return stored_.lock(); }

  // Null unless this is a mask that can give way to the output.
  const std::shared_ptr<recompute::Mask>& droppable() const { return droppable_; }

 private:
  std::shared_ptr<saved::Value> value_;
  std::weak_ptr<saved::Value> stored_;
  std::shared_ptr<recompute::Mask> droppable_;
  std::optional<torch::autograd::SavedVariable> hooked_;
  saved::Loan loan_;
};

}  // namespace safe_ops::autograd
