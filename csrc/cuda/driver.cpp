#include "driver.h"

#include <dlfcn.h>

#include <climits>
#include <stdexcept>

namespace safe_ops::cuda {
namespace {

void* open_library(const std::string& path) {
  if (void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) return library;
  throw std::runtime_error(std::string("NVIDIA's driver does not load: ") + dlerror());
}

[[noreturn]] void fail(const char* action, const std::string& name, const std::string& why) {
  throw std::runtime_error(std::string("safe_ops: could not ") + action + " '" + name + "': " + why);
}

}  // namespace

Driver::Driver(const std::string& library, int device, Compiler compile)
    : library_(open_library(library)), compile_(std::move(compile)) {
  const Function<int*, int> get_device(library_, "cuDeviceGet");
  const Function<Handle*, int> retain_context(library_, "cuDevicePrimaryCtxRetain");
  int handle = 0;
  check(get_device(&handle, device), "open the GPU", std::to_string(device));
  check(retain_context(&primary_context_, handle), "open the GPU", std::to_string(device));
}

void* Driver::find(void* library, const char* name) {
  if (void* address = dlsym(library, name)) return address;
  throw std::runtime_error(std::string("NVIDIA's driver has no ") + name + ": it must support CUDA 12");
}

void Driver::check(int status, const char* action, const std::string& name) const {
  if (status == 0) return;
  const char* why = nullptr;
  describe_(status, &why);
  fail(action, name, why ? why : "error " + std::to_string(status));
}

// A library, unlike a module, belongs to no context, so its kernels run in whichever one the stream has.
Driver::Handle Driver::kernel_named(const std::string& name) {
  std::unique_lock<std::mutex> lock(mutex_);
  if (const auto found = kernels_.find(name); found != kernels_.end()) return found->second;
  lock.unlock();  // the compiler takes the GIL, whose holder may be waiting here
  const std::optional<std::string> image = compile_(name);
  if (!image) return nullptr;
  Handle library = nullptr, kernel = nullptr;
  check(load_(&library, image->c_str(), nullptr, nullptr, 0, nullptr, nullptr, 0), "load the CUDA kernel", name);
  check(get_kernel_(&kernel, library, name.c_str()), "load the CUDA kernel", name);
  lock.lock();
  return kernels_.emplace(name, kernel).first->second;
}

void Driver::launch(const std::string& name, int64_t blocks, int threads, void* stream, const void* call,
                    const void* plan) {
  constexpr const char* action = "launch the CUDA kernel";
  if (blocks > INT_MAX) fail(action, name, "the tensor needs more blocks than a grid can hold");
  // The runtime gives a thread its context only when that thread first needs one.
  Handle context = nullptr;
  check(get_context_(&context), action, name);
  if (!context) check(set_context_(primary_context_), action, name);
  const Handle kernel = kernel_named(name);
  if (!kernel) return;
  const void* arguments[] = {call, plan};
  check(launch_(kernel, unsigned(blocks), 1, 1, unsigned(threads), 1, 1, 0, stream, arguments, nullptr), action, name);
}

}  // namespace safe_ops::cuda
