// The bfloat16 conversion that csrc/cuda uses, for a host compiler.
#pragma once

#include <cstdint>
#include <cstring>

struct __nv_bfloat162 {
  uint16_t x, y;
};

inline __nv_bfloat162 __floats2bfloat162_rn(float low, float high) {
  const auto narrow = [](float value) {
    uint32_t bits;
    std::memcpy(&bits, &value, sizeof bits);
    return uint16_t(value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
  };
  return {narrow(low), narrow(high)};
}
