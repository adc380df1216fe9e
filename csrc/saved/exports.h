// Telling whether DLPack may have handed out a pointer to a tensor's memory, through which writes go unseen.
//
// An export leaves no mark on the storage. But for as long as it lasts, it holds the tensor that it was given or a
// view of that, and a tensor which needs a gradient has to be detached first. So any holder that cannot be accounted
// for is taken to be one.
#pragma once

#include "barrier.h"

namespace safe_ops::saved {

// For an operator's argument, to which the call itself has `borrowed` references.
bool may_be_exported(const at::Tensor& tensor, int64_t borrowed);

// For a tensor that was read earlier, and may be gone. It was `root`, or that `view` of it.
bool may_be_exported(c10::StorageImpl* storage, const WeakTensor& root, const WeakTensor& view);

}  // namespace safe_ops::saved
