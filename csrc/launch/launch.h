// Running a back end's kernels.
#pragma once

#include <c10/core/DeviceGuard.h>

#include <array>

#include "layout.h"

namespace safe_ops {

// Makes a device current, and runs kernels on its current stream with scratch from its allocator.
class Launch final : Workspace {
 public:
  explicit Launch(c10::Device device);

  void forward(const Forward& call);
  void normalize(const Forward& call, const Norm& norm);
  void backward(const Backward& call);
  void moments(Dtype dtype, Shape shape, const void* x, double* out);
  void loss(const Loss& call);
  void program(const Program& call, double bytes);
  void code_windows(const WindowCodes& call);
  bool max_pool(const MaxPool& call);
  bool upsample(const Upsample& call);

  // How many kernel calls this process has made.
  static int64_t count();

  // The bytes that those of a GPU have had to read and write, leaving out what is for each channel or position.
  static int64_t bytes_moved();

 private:
  void* allocate(size_t bytes) override;
  const Backend& next(double bytes = 0);

  c10::Device device_;
  c10::OptionalDeviceGuard guard_;
  c10::SmallVector<Tensor, 4> blocks_;
  size_t used_ = 0;
  static constexpr size_t kStackBytes = 16384;  // enough that a small CPU call needs no allocator
  alignas(kScratchAlignment) std::array<char, kStackBytes> stack_;
};

}  // namespace safe_ops
