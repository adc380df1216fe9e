// The CUDA back end: the library's one translation unit and its one export. See docs/cuda.md.
//
// The caller makes the tensors' device current. Build with -fmad=false, so that a rebuilt tensor has the bits
// of the first one.
#include "backward.h"
#include "forward.h"
#include "statistics.h"

namespace safe_ops::cuda {
namespace {

struct CudaBackend final : Backend {
  const char* name() const override { return "cuda"; }

  void forward(const Forward& call, Workspace& workspace) const override {
    with_dtype(call.dtype, [&](auto d) { run_forward<decltype(d)>(call, workspace); });
  }

  void normalize(const Forward& call, const Norm& norm, Workspace& workspace) const override {
    with_dtype(call.dtype, [&](auto d) { run_normalize<decltype(d)>(call, norm, workspace); });
  }

  void backward(const Backward& call, Workspace& workspace) const override {
    with_dtype(call.dtype, [&](auto d) { run_backward<decltype(d)>(call, workspace); });
  }

  void moments(Dtype dtype, Shape shape, const void* x, double* out, Workspace& workspace) const override {
    with_dtype(dtype, [&](auto d) { run_moments<decltype(d)>(shape, x, out, workspace); });
  }
};

}  // namespace
}  // namespace safe_ops::cuda

extern "C" __attribute__((visibility("default"))) const safe_ops::Backend* safe_ops_backend() {
  static const safe_ops::cuda::CudaBackend backend;
  return &backend;
}
