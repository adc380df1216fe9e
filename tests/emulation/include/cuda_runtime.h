// As much of CUDA as csrc/cuda uses, for a host compiler. For tests only; emulator.cpp runs the kernels.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>

#define __global__
#define __device__
#define __shared__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline

struct dim3 {
  unsigned x;
  explicit dim3(unsigned x = 1) : x(x) {}
};

extern dim3 threadIdx, blockIdx, blockDim;

using cudaStream_t = struct Stream*;

enum cudaError_t { cudaSuccess, cudaErrorLaunchFailure };

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

namespace emulation {

cudaError_t run(const cudaLaunchConfig_t& config, const std::function<void()>& kernel);
void fault(const char* what);  // makes the running launch fail
uint64_t shuffle_xor(unsigned lanes, uint64_t value, int distance);

inline void copy_vector(void* to, const void* from) {
  if ((reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from)) % 16) {
    return fault("misaligned 16-byte access");
  }
  std::memcpy(to, from, 16);
}

}  // namespace emulation

struct alignas(16) uint4 {
  unsigned x = 0, y = 0, z = 0, w = 0;
  uint4(unsigned x, unsigned y, unsigned z, unsigned w) : x(x), y(y), z(z), w(w) {}
  uint4(const uint4& other) { emulation::copy_vector(this, &other); }
  uint4& operator=(const uint4&) = delete;
};

struct alignas(16) double2 {
  double x, y;
};

inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) {
  return {x, y, z, w};
}

inline void __stwb(uint4* to, const uint4& value) {
  emulation::copy_vector(to, &value);
}

void __syncthreads();

template <class T>
T __shfl_xor_sync(unsigned lanes, T value, int distance) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = emulation::shuffle_xor(lanes, bits, distance);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

inline uint64_t __umul64hi(uint64_t a, uint64_t b) {
  return uint64_t(__uint128_t(a) * b >> 64);
}

inline int __popc(unsigned bits) {
  return __builtin_popcount(bits);
}

inline int __ffs(int bits) {
  return __builtin_ffs(bits);
}

inline int64_t min(int64_t a, int64_t b) {
  return a < b ? a : b;
}

template <class... Params, class... Args>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Params...), Args&&... args) {
  return emulation::run(*config, [&] { kernel(args...); });
}

cudaError_t cudaGetLastError();
const char* cudaGetErrorString(cudaError_t error);
