// Loading and launching kernels through NVIDIA's driver, which is opened at run time: the build needs no CUDA header.
#pragma once

#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>

namespace safe_ops::cuda {

// Gives the machine code or the PTX of the kernel with this name. See kernels/entry.cu. During a dry run, which only
// collects the names, it gives nothing, and that launch is left out.
using Compiler = std::function<std::optional<std::string>(const std::string& name)>;

// The kernels of one GPU. Every failure throws std::runtime_error.
class Driver {
 public:
  Driver(const std::string& library, int device, Compiler compile);

  // Queues a kernel, which is compiled and loaded if this is its first use. Nothing here waits for the device.
  void launch(const std::string& name, int64_t blocks, int threads, void* stream, const void* call, const void* plan);

 private:
  using Handle = void*;

  template <class... Arguments>
  struct Function {
    Function(void* library, const char* name) : address(find(library, name)) {}
    int operator()(Arguments... arguments) const {
      return reinterpret_cast<int (*)(Arguments...)>(address)(arguments...);
    }
    void* address;
  };

  static void* find(void* library, const char* name);
  Handle kernel_named(const std::string& name);
  void check(int status, const char* action, const std::string& name) const;

  void* const library_;
  const Function<int, const char**> describe_{library_, "cuGetErrorString"};
  const Function<Handle*> get_context_{library_, "cuCtxGetCurrent"};
  const Function<Handle> set_context_{library_, "cuCtxSetCurrent"};
  const Function<Handle*, const void*, void*, void*, unsigned, void*, void*, unsigned> load_{library_,
                                                                                             "cuLibraryLoadData"};
  const Function<Handle*, Handle, const char*> get_kernel_{library_, "cuLibraryGetKernel"};
  const Function<Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Handle, const void**,
                 void*>
      launch_{library_, "cuLaunchKernel"};

  const Compiler compile_;
  Handle primary_context_ = nullptr;
  std::mutex mutex_;
  std::unordered_map<std::string, Handle> kernels_;
};

}  // namespace safe_ops::cuda
