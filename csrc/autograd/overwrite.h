// What surrounds every in-place write that we see coming, whether our kernel makes it or stock's.
#pragma once

#include "../saved/claim.h"

namespace safe_ops::autograd {

class Overwrite {
 public:
  // Unlocks `target` if that is allowed. If stock would refuse the write, it gives hooks their own copies, or raises.
  // Our own ops may write to a custom Function's view outside any scope too.
  Overwrite(const at::Tensor& target, bool recording, bool by_our_op);

  // Call once the write is in the history of `target`. If it has taken no mutable pointer, as with an empty index, the
  // version that it has added is passed over.
  void recorded(const at::Tensor& target);

 private:
  std::shared_ptr<saved::Claim> claim_;
  std::vector<at::Tensor> roots_;    // of the views that it has unlocked; the claim lasts as long as their history
  std::optional<uint32_t> version_;  // before the write
};

}  // namespace safe_ops::autograd
