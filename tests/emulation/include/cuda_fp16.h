// The float16 conversions that csrc/cuda uses, for a host compiler.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

struct __half {
  uint16_t bits;
};

struct __half2 {
  __half x, y;
};

inline __half __ushort_as_half(uint16_t bits) {
  return {bits};
}

inline float __half2float(__half half) {
  const uint32_t magnitude = half.bits & 0x7fff;
  const uint32_t rebiased = (magnitude << 13) + ((magnitude >= 0x7c00 ? 224u : 112u) << 23);
  float value;
  std::memcpy(&value, &rebiased, sizeof value);
  if (magnitude < 0x400) value = float(magnitude) * 0x1p-24f;
  return std::copysign(value, float(int16_t(half.bits)));
}

inline __half __float2half_rn(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  const uint32_t sign = bits >> 16 & 0x8000;
  const float size = std::fabs(value);
  if (value != value) return {0x7fff};
  if (size >= 65520.0f) return {uint16_t(sign | 0x7c00)};
  if (size < 0x1p-14f) return {uint16_t(sign | uint32_t(std::rint(size * 0x1p24f)))};
  const uint32_t rebiased = (bits & 0x7fffffff) - (112u << 23);
  return {uint16_t(sign | (rebiased + 0xfff + (rebiased >> 13 & 1)) >> 13)};
}

inline __half2 __floats2half2_rn(float low, float high) {
  return {__float2half_rn(low), __float2half_rn(high)};
}
