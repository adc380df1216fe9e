// What lets one header serve both the host's compiler and NVRTC, which has no standard library.
#pragma once

#ifdef __CUDACC_RTC__
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long long;
using int64_t = long long;
#define NAN __int_as_float(0x7fc00000)
#define SAFE_OPS_INLINE __device__ __forceinline__
#else
#include <cmath>
#include <cstddef>
#include <cstdint>
#define SAFE_OPS_INLINE inline __attribute__((always_inline))
#endif
