// How the tensors of a kernel call lie in memory, and making new ones that lie so.
#pragma once

#include "devices.h"

namespace safe_ops {

Dtype dtype_of(c10::ScalarType type);

// The dtype of per-channel state.
inline c10::ScalarType real_type(const Tensor& tensor) {
  return tensor.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
}

inline const void* address(const Tensor& tensor) {
  return tensor.defined() ? tensor.const_data_ptr() : nullptr;
}

inline void* mutable_address(const Tensor& tensor) {
  return tensor.defined() ? tensor.mutable_data_ptr() : nullptr;
}

// The dtype, device, sizes and dense strides that all tensors of one kernel call share.
class Layout {
 public:
  Layout() = default;
  static Layout like(const Tensor& tensor);                                    // as empty_like's
  static Layout for_pointwise(const Tensor& input, const Tensor& other = {});  // as TensorIterator's output
  static Layout for_batch_norm(const Tensor& tensor);                          // as stock's batch_norm on the CPU
  static Layout in_format(const Tensor& tensor, at::MemoryFormat format);

  bool matches(const Tensor& tensor) const;
  Tensor empty() const { return empty(dtype_); }
  Tensor empty(c10::ScalarType dtype) const;
  Tensor empty_mask() const;
  Tensor conform(const Tensor& tensor) const;  // the tensor itself if it matches, else a copy that does

  c10::IntArrayRef sizes() const { return sizes_; }
  c10::IntArrayRef strides() const { return strides_; }
  int64_t numel() const { return c10::multiply_integers(sizes_); }
  c10::Device device() const { return device_; }
  c10::ScalarType scalar_type() const { return dtype_; }
  Dtype dtype() const;
  Shape flat() const { return {1, 1, numel()}; }
  Shape by_channel() const;
  Shape by_group(int64_t groups) const;  // for a layout from in_format()

 private:
  Layout(const Tensor& tensor, c10::IntArrayRef strides);

  c10::DimVector sizes_, strides_;
  c10::ScalarType dtype_ = at::kFloat;
  c10::Device device_ = at::kCPU;
};

// Those of a pooling over the last `dims` dimensions, from its operator's arguments.
using Windows = c10::SmallVector<Window, 3>;
Windows windows_of(const Tensor& input, const Tensor& output, int64_t dims, c10::IntArrayRef kernel,
                   c10::IntArrayRef stride, c10::IntArrayRef padding, c10::IntArrayRef dilation);

Tensor empty_vector(c10::IntArrayRef sizes, c10::ScalarType dtype, c10::Device device);

}  // namespace safe_ops
