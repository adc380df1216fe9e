// What older versions of c10::Stream cannot tell.
#pragma once

#include <c10/core/StreamGuard.h>
#include <dlfcn.h>

#include "version.h"

namespace safe_ops::compat {

// A function of a library that PyTorch has loaded, or null.
template <class Signature>
Signature* loaded_function(const char* library, const char* name) {
  void* handle = dlopen(library, RTLD_NOW | RTLD_NOLOAD);
  return handle ? reinterpret_cast<Signature*>(dlsym(handle, name)) : nullptr;
}

// Only for a stream of NVIDIA's.
inline void* native_handle(c10::Stream stream) {
#if SAFE_OPS_TORCH_AT_LEAST(2, 11)
  return stream.native_handle();
#else
  static const auto current =
      loaded_function<int(int, void**)>("libtorch_cuda.so", "aoti_torch_get_current_cuda_stream");
  const c10::StreamGuard guard(stream);
  void* handle = nullptr;
  TORCH_CHECK(current && current(stream.device_index(), &handle) == 0, "safe_ops cannot find the current CUDA stream");
  return handle;
#endif
}

// Whether its work is being recorded for a graph.
inline bool is_capturing(c10::Stream stream) {
  if (!stream.device().is_cuda()) return false;
#if SAFE_OPS_TORCH_AT_LEAST(2, 13)
  return stream.is_capturing();
#else
  static const auto ask = loaded_function<int(void*, int*)>("libcuda.so.1", "cuStreamIsCapturing");
  int status = 0;
  return ask && ask(native_handle(stream), &status) == 0 && status != 0;
#endif
}

}  // namespace safe_ops::compat
