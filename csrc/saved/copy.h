// Copying views of a storage that is about to be overwritten.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace safe_ops::saved {

using at::Tensor;

// The bytes of its storage that a tensor spans.
struct Extent {
  int64_t begin = 0, end = 0;

  static Extent of(const Tensor& tensor);
  bool empty() const { return end == begin; }
  bool fits_in(const c10::Storage& storage) const { return size_t(end) <= storage.nbytes(); }
};

struct Copy {
  Tensor values;
  std::optional<c10::Stream> stream;  // the writer's, on which it was queued
};

// A copy of each view. They must share one storage, and none may be empty. Views that overlap keep their strides and
// share their bytes. Views that are mostly gaps, such as a column, are copied on their own.
std::vector<Copy> copy_views(c10::ArrayRef<Tensor> views);

// How many bytes have been copied in this process.
int64_t bytes_copied();

}  // namespace safe_ops::saved
