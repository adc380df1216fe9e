// How a tensor reads its storage, so that the same view can be taken of other memory.
#pragma once

#include <ATen/core/Tensor.h>

namespace safe_ops::saved {

struct Geometry {
  c10::DimVector sizes, strides;
  int64_t offset = 0;
  caffe2::TypeMeta dtype;
  c10::DispatchKeySet keys;  // which hold the lazy flags

  static Geometry of(const at::Tensor& tensor) {
    return {c10::DimVector(tensor.sizes()), c10::DimVector(tensor.strides()), tensor.storage_offset(), tensor.dtype(),
            tensor.key_set()};
  }

  bool operator==(const Geometry& other) const {
    return std::tie(offset, dtype, keys, sizes, strides) ==
           std::tie(other.offset, other.dtype, other.keys, other.sizes, other.strides);
  }

  // The result has no history, and no operator is called.
  at::Tensor in(c10::Storage memory, const c10::VariableVersion& counter) const {
    at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(c10::TensorImpl::VIEW, std::move(memory), keys, dtype);
    view.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
    view.unsafeGetTensorImpl()->set_version_counter(counter);
    return view;
  }

  at::Tensor in(const at::Tensor& memory) const {
    return in(memory.storage(), memory.unsafeGetTensorImpl()->version_counter());
  }
};

// A run of `count` elements from the start of a tensor's storage.
inline at::Tensor flat(const at::Tensor& tensor, int64_t count, c10::ScalarType dtype) {
  return Geometry{{count}, {1}, 0, c10::scalarTypeToTypeMeta(dtype), tensor.key_set()}.in(tensor);
}

}  // namespace safe_ops::saved
