// Which devices have a back end, and so which tensors have a kernel.
#pragma once

#include <ATen/core/Tensor.h>

#include "../backend.h"

namespace safe_ops {

using at::Tensor;

// The latest back end of the CPU or of one GPU, or null if it has never had one.
const Backend* backend_for(c10::Device device);

// Null closes the device to new ops. The graphs that are already recorded may still rebuild tensors on its back end.
void set_backend(c10::Device device, const Backend* backend);
bool is_open(c10::Device device);

// Readies a device's back end, and says whether that is settled. It may block.
using Preparer = bool (*)(c10::Device);

// Whether a device is open, once it has been prepared.
bool opens(c10::Device device);

// opens() calls `prepare` for each device of this type, until it returns true.
void on_first_use(c10::DeviceType type, Preparer prepare);

// An ordinary strided tensor on the CPU, CUDA, XPU or MPS: no wrapper or lazy flag, and no subclass that sees
// operators.
bool is_ordinary(const Tensor& tensor);

// The same, but it may be lazily conjugated or negated. That changes how bytes are read, not where they lie.
bool has_ordinary_storage(const Tensor& tensor);

// Whether something traces, transforms or intercepts this thread's operators.
bool is_intercepted();

// While one lives, the dispatch modes that were already active count for nothing in is_intercepted(), and `intercepted`
// stands for them. A checkpoint's replay needs that, to choose the ops that its forward pass chose.
class AsIfIntercepted {
 public:
  explicit AsIfIntercepted(bool intercepted);
  AsIfIntercepted(const AsIfIntercepted&) = delete;
  AsIfIntercepted& operator=(const AsIfIntercepted&) = delete;
  ~AsIfIntercepted();

 private:
  friend bool is_intercepted();
  const AsIfIntercepted* outer_;
  bool intercepted_;
  int64_t modes_;
};

// An ordinary floating-point tensor with a back end and no forward gradient, while operators are not intercepted.
bool has_kernel(const Tensor& tensor);

}  // namespace safe_ops
