// One tensor that one of our autograd nodes keeps, by a ref or else by the saved-tensor hooks in force.
#pragma once

#include "../recompute/ref.h"
#include "../saved/loan.h"
#include "../saved/scope.h"

namespace safe_ops::autograd {

// It has no history: the node's edges supply that.
class Kept {
 public:
  Kept() = default;

  // A tensor that other code can reach and overwrite.
  static Kept shared(const Tensor& tensor) {
    Kept kept;
    if (saved::under_other_hooks()) {
      kept.hooked_.emplace(kept.loan_.lend(saved::alias_of(tensor)), /*is_output=*/false);
    } else {
      kept.ref_ = recompute::Ref::save(tensor, saved::recomputing(), /*exact=*/true);
    }
    return kept;
  }

  // A mask or constants that nothing else can reach. It must be filled already: hooks may copy it.
  static Kept owned(const Tensor& tensor) {
    Kept kept;
    if (tensor.defined() && saved::under_other_hooks()) {
      kept.hooked_.emplace(tensor, /*is_output=*/false);
    } else if (tensor.defined()) {
      kept.ref_ = recompute::Ref::save(tensor, /*recompute=*/false, /*exact=*/true);
    }
    return kept;
  }

  // Undefined if nothing is kept. Hooks may give it back with other strides.
  Tensor get() const {
    if (hooked_) return loan_.redeem(hooked_->unpack());
    return ref_ ? ref_->get() : Tensor();
  }

  // Likewise, for a node other than the one that kept it.
  Tensor peek() const { return ref_ ? ref_->peek() : get(); }

  // Null under other hooks.
  const std::shared_ptr<recompute::Ref>& ref() const { return ref_; }

 private:
  std::shared_ptr<recompute::Ref> ref_;
  std::optional<torch::autograd::SavedVariable> hooked_;
  saved::Loan loan_;
};

}  // namespace safe_ops::autograd
