// Keeps tags alive from the op that makes one until its tensor is saved, written or freed.
#pragma once

#include "tag.h"

namespace safe_ops::recompute {

// Tags a tensor that an op has just written, for the ops that may save it. It returns null if that cannot be done.
//
// The caller is about to let go of the op's inputs, so those that the recipe would keep in the tensor's place are
// pinned. They take less memory than the tensor does, and go with it.
std::shared_ptr<Tag> offer(const Tensor& tensor, std::shared_ptr<Recipe> recipe, uint32_t due_bumps = 0);

// Releases the pins of `decided`, and those of each tensor that has been written or freed.
void release_spent_pins(const Tag* decided = nullptr);

// For when this thread's last scope closes.
void release_own_pins();

// Call before a node reads what it kept. The first call in a pass releases the pins of all threads, since backward may
// run on another than forward did.
void enter_backward();

}  // namespace safe_ops::recompute
