// Writing to the input or output of a module that has a full backward hook.
#pragma once

#include <ATen/core/Tensor.h>

namespace safe_ops::autograd {

// The tensors that a module's full backward hook passes on are views that PyTorch forbids writing to, because
// the write would take the hook out of their history. This puts the hook into the history of their base, after
// which they are ordinary views. Any other tensor is left alone.
void unlock_hooked_view(const at::Tensor& tensor);

}  // namespace safe_ops::autograd
