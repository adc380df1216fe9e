// Between tensors and back ends: which tensors have a kernel, how they lie in memory, and running one.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>

#include <array>

#include "backend.h"

namespace safe_ops {

using at::Tensor;

// The back end of the CPU or of one GPU, or null.
const Backend* backend_for(c10::Device device);
void set_backend(c10::Device device, const Backend* backend);

// Readies a device's back end, and says whether that is settled. It may block, and may run ops itself.
using Preparer = bool (*)(c10::Device);

// has_kernel() calls `prepare` for each device of this type, until it returns true.
void on_first_use(c10::DeviceType type, Preparer prepare);

// An ordinary strided tensor on the CPU or a GPU: no subclass, wrapper or lazy flag.
bool is_plain(const Tensor& tensor);

// A plain floating-point tensor with a back end and no forward gradient, while nothing traces, transforms or
// intercepts operators.
bool has_kernel(const Tensor& tensor);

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
  static Layout like(const Tensor& tensor);            // as empty_like's
  static Layout for_batch_norm(const Tensor& tensor);  // as the output of stock's batch_norm

  bool matches(const Tensor& tensor) const;
  Tensor empty() const;
  Tensor empty_mask() const;
  Tensor conform(const Tensor& tensor) const;  // the tensor itself if it matches, else a copy that does

  c10::IntArrayRef sizes() const { return sizes_; }
  c10::IntArrayRef strides() const { return strides_; }
  int64_t numel() const { return c10::multiply_integers(sizes_); }
  c10::Device device() const { return device_; }
  c10::ScalarType scalar_type() const { return dtype_; }
  Dtype dtype() const;
  Shape flat() const { return {1, 1, numel()}; }
  Shape by_channel() const;  // only for a layout from for_batch_norm

 private:
  Layout(const Tensor& tensor, c10::IntArrayRef strides);

  c10::DimVector sizes_, strides_;
  c10::ScalarType dtype_ = at::kFloat;
  c10::Device device_ = at::kCPU;
};

Tensor empty_vector(c10::IntArrayRef sizes, c10::ScalarType dtype, c10::Device device);

// Makes a device current, and runs kernels on its current stream with scratch from its allocator.
class Launch final : Workspace {
 public:
  explicit Launch(c10::Device device);

  void forward(const Forward& call);
  void normalize(const Forward& call, const Norm& norm);
  void backward(const Backward& call);
  void moments(Dtype dtype, Shape shape, const void* x, double* out);

  // How many kernel calls this process has made.
  static int64_t count();

 private:
  void* allocate(size_t bytes) override;
  const Backend& next();

  c10::Device device_;
  c10::OptionalDeviceGuard guard_;
  c10::SmallVector<Tensor, 4> blocks_;
  size_t used_ = 0;
  alignas(64) std::array<char, 16384> stack_;  // spares small CPU calls the allocator
};

}  // namespace safe_ops
