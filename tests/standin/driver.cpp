// The part of NVIDIA's driver that loads and launches our kernels. Each runs to its end before the launch returns.
#include <algorithm>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <utility>

#include "kernel.h"

namespace {

constexpr int kLaunchFailed = 719, kInvalidContext = 201;

struct Library {
  std::string image, name;
  std::unique_ptr<standin::Kernel> kernel;
};

// These are never destroyed, because PyTorch still frees memory while the process exits.
auto& mutex = *new std::recursive_mutex;
auto& regions = *new std::vector<standin::Region>;
auto& traced = *new std::string;
thread_local std::string last_error;
thread_local void* context = nullptr;

// The words among a kernel's arguments that point into an allocation.
std::string addresses_in(const std::vector<uint8_t>& parameters) {
  std::string found;
  for (size_t at = 0; at + sizeof(uint64_t) <= parameters.size(); at += sizeof(uint64_t)) {
    uint64_t word;
    std::memcpy(&word, &parameters[at], sizeof word);
    if (std::ranges::any_of(regions, [&](auto region) { return region.holds(word, 1); }))
      found += " " + std::to_string(word);
  }
  return found;
}

}  // namespace

void standin::trace_line(const std::string& line) {
  const std::lock_guard lock(mutex);
  traced += line + "\n";
}

extern "C" {

Controls standin_controls = {};

void standin_allow(const void* begin, size_t bytes) {
  const std::lock_guard lock(mutex);
  regions.push_back({uint64_t(begin), uint64_t(begin) + bytes});
}

void standin_forbid(const void* begin) {
  const std::lock_guard lock(mutex);
  std::erase_if(regions, [&](auto region) { return region.begin == uint64_t(begin); });
}

const char* standin_take_trace() {
  const std::lock_guard lock(mutex);
  static std::string taken;
  return (taken = std::exchange(traced, "")).c_str();
}

int cuGetErrorString(int, const char** text) {
  *text = last_error.c_str();
  return 0;
}

int cuDeviceGet(int* device, int index) {
  *device = index;
  return 0;
}

int cuDevicePrimaryCtxRetain(void** primary, int) {
  *primary = &mutex;
  return 0;
}

int cuCtxGetCurrent(void** current) {
  *current = context;
  return 0;
}

int cuCtxSetCurrent(void* current) {
  context = current;
  return 0;
}

int cuLibraryLoadData(Library** library, const char* image, void*, void*, unsigned, void*, void*, unsigned) {
  *library = new Library{image, {}, {}};
  return 0;
}

int cuLibraryGetKernel(Library** kernel, Library* library, const char* name) try {
  const std::lock_guard lock(mutex);
  if (library->image.find(".entry " + std::string(name) + "(") == std::string::npos)
    throw std::runtime_error("no such PTX");
  library->name = name;
  library->kernel = std::make_unique<standin::Kernel>(std::exchange(library->image, {}));
  *kernel = library;
  return 0;
} catch (const std::exception& error) {
  last_error = error.what();
  return kLaunchFailed;
}

// Only PyTorch asks so, for the kernels that it compiles as it runs. Like the rest of stock's, they do nothing.
int cuModuleGetFunction(Library** kernel, void*, const char*) {
  static Library stock;
  *kernel = &stock;
  return 0;
}

int cuLaunchKernel(Library* library, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned,
                   unsigned, void* stream, void** arguments, void*) try {
  if (!library->kernel) return standin::trace("stock", stream, blocks), 0;
  if (!context) return last_error = "this thread has no context", kInvalidContext;
  const std::lock_guard lock(mutex);
  ++standin_controls.launches;
  if (standin_controls.traces) {
    const std::string head = library->name + " " + std::to_string(uint64_t(stream)) + " " + std::to_string(blocks);
    standin::trace_line(head + addresses_in(library->kernel->parameters(arguments)));
  }
  if (standin_controls.most_blocks < 0) return 0;
  library->kernel->run(blocks, threads, arguments, standin_controls.checks_addresses ? &regions : nullptr);
  return 0;
} catch (const std::exception& error) {
  last_error = error.what();
  return kLaunchFailed;
}

}  // extern "C"
