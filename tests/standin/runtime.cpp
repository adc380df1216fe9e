// CUDA's runtime for two GPUs whose memory is the host's. Stock's kernels do nothing. Copies are made at once.
//
// The build gives every other function that PyTorch imports a body that reports success.
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <vector>

#include "controls.h"

// Each notes the capture that it belongs to, or 0.
struct CUstream_st {
  unsigned long long capture = 0;
};
struct CUevent_st : CUstream_st {};

namespace {

// An A100, or an H100 under STANDIN_HOPPER, for which PyTorch has other kernels, such as those for float8.
const int kMajor = std::getenv("STANDIN_HOPPER") ? 9 : 8;
constexpr int kMultiprocessors = 108;
constexpr int kMostThreadsAttribute = 0;
constexpr size_t kMemory = size_t(80) << 30;

struct Allocation {
  size_t bytes;
  int device;
};

struct Configuration {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;
};

thread_local int current_device = 0;
thread_local std::vector<Configuration> configurations;
auto& mutex = *new std::mutex;
auto& allocations = *new std::map<const char*, Allocation>;
auto& streams = *new std::vector<cudaStream_t>;

// The default streams are small numbers, and cannot be captured.
unsigned long long capture_of(cudaStream_t stream) {
  return uintptr_t(stream) > uintptr_t(cudaStreamPerThread) ? stream->capture : 0;
}

template <class T, class Value>
cudaError_t answer(T* place, Value value) {
  if (place) *place = T(value);
  return cudaSuccess;
}

cudaError_t launch(dim3 grid, cudaStream_t stream) {
  standin::trace("stock", stream, grid.x);
  return cudaSuccess;
}

// Where no kernel runs, the values of activations mean nothing, and touching their pages would only cost memory.
bool is_skipped(size_t bytes) {
  return standin_controls.most_blocks < 0 && bytes >= 1 << 20;
}

}  // namespace

extern "C" {

void** __cudaRegisterFatBinary(void*) {
  return new void*;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
  configurations.push_back({grid, block, shared_bytes, stream});
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, cudaStream_t* stream) {
  const Configuration last = configurations.back();
  configurations.pop_back();
  *grid = last.grid, *block = last.block, *shared_bytes = last.shared_bytes;
  return answer(stream, last.stream);
}

cudaError_t __cudaLaunchKernel(void*, dim3 grid, dim3, void**, size_t, cudaStream_t stream) {
  return launch(grid, stream);
}
cudaError_t cudaLaunchKernel(const void*, dim3 grid, dim3, void**, size_t, cudaStream_t stream) {
  return launch(grid, stream);
}

cudaError_t cudaGetDeviceCount(int* count) {
  return answer(count, 2);
}
cudaError_t cudaGetDevice(int* device) {
  return answer(device, current_device);
}
cudaError_t cudaSetDevice(int device) {
  return answer(&current_device, device);
}
cudaError_t cudaDriverGetVersion(int* version) {
  return answer(version, CUDART_VERSION);
}
cudaError_t cudaRuntimeGetVersion(int* version) {
  return answer(version, CUDART_VERSION);
}
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  return answer(can, 0);
}
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* most) {
  return answer(least, 0), answer(most, -3);
}
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return answer(free, kMemory), answer(total, kMemory);
}
const char* cudaGetErrorString(cudaError_t) {
  return "what graph capture forbids, or a fault of the stand-in";
}
const char* cudaGetErrorName(cudaError_t) {
  return "standin";
}
int cuDevicePrimaryCtxGetState(int, unsigned* flags, int* active) {
  return answer(flags, 0), answer(active, 1);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* device, int) {
  *device = {};
  std::strcpy(device->name, "Stand-in GPU");
  device->major = kMajor;
  device->totalGlobalMem = kMemory;
  device->multiProcessorCount = kMultiprocessors;
  device->warpSize = device->maxBlocksPerMultiProcessor = 32;
  device->maxThreadsPerBlock = device->maxThreadsDim[0] = device->maxThreadsDim[1] = 1024;
  device->maxThreadsDim[2] = 64;
  device->maxThreadsPerMultiProcessor = 2048;
  device->maxGridSize[0] = INT32_MAX;
  device->maxGridSize[1] = device->maxGridSize[2] = UINT16_MAX;
  device->sharedMemPerBlock = 48 << 10;
  device->sharedMemPerBlockOptin = device->sharedMemPerMultiprocessor = 163 << 10;
  device->regsPerBlock = device->regsPerMultiprocessor = 64 << 10;
  device->l2CacheSize = 40 << 20;
  device->unifiedAddressing = 1;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  cudaDeviceProp device;
  cudaGetDeviceProperties(&device, 0);
  const std::map<cudaDeviceAttr, int> known = {
      {cudaDevAttrMultiProcessorCount, device.multiProcessorCount},
      {cudaDevAttrComputeCapabilityMajor, device.major},
      {cudaDevAttrComputeCapabilityMinor, device.minor},
      {cudaDevAttrMaxGridDimX, device.maxGridSize[0]},
      {cudaDevAttrWarpSize, device.warpSize},
      {cudaDevAttrMaxSharedMemoryPerBlock, device.sharedMemPerBlock},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, device.sharedMemPerBlockOptin},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, device.sharedMemPerMultiprocessor},
  };
  return answer(value, known.contains(attribute) ? known.at(attribute) : 1024);
}

// On success, NVRTC would go on to use the driver's private interface.
int cuInit(unsigned) {
  return cudaErrorNoDevice;
}

// Triton asks the driver instead.
int cuDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  return cudaDeviceGetAttribute(value, attribute, 0);
}
int cuFuncGetAttribute(int* value, int attribute, void*) {
  return answer(value, attribute == kMostThreadsAttribute ? 1024 : 0);
}
int cuPointerGetAttribute(void** on_device, int, void* pointer) {
  return answer(on_device, pointer);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* kernel, const void*) {
  *kernel = {};
  kernel->maxThreadsPerBlock = 1024;
  kernel->numRegs = 32;
  kernel->ptxVersion = kernel->binaryVersion = 10 * kMajor;
  kernel->maxDynamicSharedSizeBytes = 48 << 10;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  return answer(blocks, 2);
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  void* found = dlsym(RTLD_DEFAULT, name);
  *function = found ? found : reinterpret_cast<void*>(+[] { return 0; });
  return answer(result, cudaDriverEntryPointSuccess);
}

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  *memory = mmap(nullptr, bytes + !bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*memory == MAP_FAILED) return cudaErrorMemoryAllocation;
  standin_allow(*memory, bytes);
  const std::lock_guard lock(mutex);
  allocations[static_cast<char*>(*memory)] = {bytes, current_device};
  return cudaSuccess;
}

cudaError_t cudaFree(void* memory) {
  standin_forbid(memory);
  const std::lock_guard lock(mutex);
  if (const auto entry = allocations.extract(static_cast<char*>(memory))) munmap(memory, entry.mapped().bytes);
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned) {
  return answer(memory, valloc(bytes));
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = {};
  const std::lock_guard lock(mutex);
  auto found = allocations.upper_bound(static_cast<const char*>(pointer));
  if (found == allocations.begin() || pointer >= (--found)->first + found->second.bytes) return cudaSuccess;
  attributes->type = cudaMemoryTypeDevice;
  attributes->device = found->second.device;
  return answer(&attributes->devicePointer, pointer);
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
  standin::trace("copy", stream, 0, to, from);
  if (!is_skipped(bytes)) std::memmove(to, from, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes, cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  standin::trace("fill", stream, 0, to);
  if (!is_skipped(bytes)) std::memset(to, value, bytes);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  const std::lock_guard lock(mutex);
  return answer(stream, streams.emplace_back(new CUstream_st));
}

cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
  return answer(priority, 0);
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return capture_of(stream) ? cudaErrorStreamCaptureUnsupported : cudaSuccess;
}
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return answer(event, new CUevent_st);
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  standin::trace("record", stream, event);
  return answer(&event->capture, capture_of(stream));
}

// A stream joins the capture of an event that it waits for, and may wait for none from outside its own.
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  standin::trace("wait", stream, event);
  if (capture_of(stream)) return stream->capture == event->capture ? cudaSuccess : cudaErrorStreamCaptureIsolation;
  const std::lock_guard lock(mutex);
  for (const cudaStream_t other : streams) {
    if (!event->capture || other->capture != event->capture) continue;
    return stream ? answer(&stream->capture, event->capture) : cudaErrorStreamCaptureImplicit;
  }
  return event->capture ? cudaErrorInvalidValue : cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  static std::atomic<int> captures;
  return answer(&stream->capture, ++captures);
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  const std::lock_guard lock(mutex);
  const auto ended = stream->capture;
  for (const cudaStream_t each : streams) each->capture = each->capture == ended ? 0 : each->capture;
  return answer(graph, ended);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return answer(status, capture_of(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone);
}

int cuStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t**,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData**,
#endif
                                     size_t* dependencies) {
  answer(id, capture_of(stream)), answer(graph, capture_of(stream)), answer(dependencies, 0);
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* count) {
  return answer(count, 1);
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* runnable, cudaGraph_t graph, unsigned long long) {
  return answer(runnable, graph);
}

}  // extern "C"
