// The steps round an in-place write.
#pragma once

#include "rescue.h"

namespace safe_ops::autograd {

// The tensors that a module's full backward hook passes on are views that PyTorch forbids writing to, because
// the write would take the hook out of their history. This puts the hook into the history of their base, after
// which they are ordinary views. Any other tensor is left alone.
void unlock_hooked_view(const at::Tensor& tensor);

// Raises stock's error if `target` may not be overwritten.
void check_writable(const at::Tensor& target, bool recording);

}  // namespace safe_ops::autograd
