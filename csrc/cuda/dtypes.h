// The four dtypes: the arithmetic that math::StageMath asks for, and how 16 bytes of each turn into Reals.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>
#include <cstring>

#include "../math/stage.h"
#include "launch.h"

namespace safe_ops::cuda {

// Registers, as long as every index is known at compile time: loops over one must be unrolled.
template <class T, int size>
struct Array {
  T items[size];
  SAFE_OPS_INLINE T& operator[](int i) { return items[i]; }
  SAFE_OPS_INLINE const T& operator[](int i) const { return items[i]; }
};

// Sixteen bytes of a tensor. They stay as words until they are used, so a load does not stall its thread.
using Pack = Array<uint32_t, 4>;

template <class To, class From>
SAFE_OPS_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// `Bits` is the unsigned integer as wide as an element.
template <class RealType, class BitsType>
struct Arithmetic {
  using Real = RealType;
  using V = Real;
  using Bits = BitsType;
  static constexpr int kLanes = sizeof(Pack) / sizeof(Bits);
  static constexpr unsigned kAllLanes = (1u << kLanes) - 1;
  static constexpr bool kRoundingKeepsSign = sizeof(Bits) == sizeof(Real);
  using Lanes = Array<Real, kLanes>;

  SAFE_OPS_INLINE static V splat(double v) { return V(v); }
  SAFE_OPS_INLINE static V fma(V a, V b, V c) { return std::fma(a, b, c); }
  SAFE_OPS_INLINE static V exp(V v) { return std::exp(v); }
  SAFE_OPS_INLINE static V select(bool chosen, V yes, V no) { return chosen ? yes : no; }
  SAFE_OPS_INLINE static V at_least(V v, V low) { return low > v ? low : v; }
  SAFE_OPS_INLINE static V at_most(V v, V high) { return high < v ? high : v; }
};

template <class Real, class Bits>
struct FullWidth : Arithmetic<Real, Bits> {
  using Lanes = typename Arithmetic<Real, Bits>::Lanes;
  SAFE_OPS_INLINE static Real round(Real v) { return v; }
  SAFE_OPS_INLINE static Real widen(Bits bits) { return bit_cast<Real>(bits); }
  SAFE_OPS_INLINE static Lanes unpack(const Pack& pack) { return bit_cast<Lanes>(pack); }
  SAFE_OPS_INLINE static Pack pack(const Lanes& lanes) { return bit_cast<Pack>(lanes); }
};

// A `Format` converts two values at a time, which takes the hardware one instruction.
template <class Format>
struct HalfWidth : Arithmetic<float, uint16_t> {
  SAFE_OPS_INLINE static float round(float v) { return Format::high(Format::narrow(0, v)); }
  SAFE_OPS_INLINE static float widen(uint16_t bits) { return Format::low(bits); }

  SAFE_OPS_DEVICE static Lanes unpack(const Pack& pack) {
    Lanes lanes;
#pragma unroll
    for (int i = 0; i < 4; ++i) lanes[2 * i] = Format::low(pack[i]), lanes[2 * i + 1] = Format::high(pack[i]);
    return lanes;
  }

  SAFE_OPS_DEVICE static Pack pack(const Lanes& lanes) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < 4; ++i) pack[i] = Format::narrow(lanes[2 * i], lanes[2 * i + 1]);
    return pack;
  }
};

struct BFloat16Format {
  SAFE_OPS_INLINE static float low(uint32_t word) { return bit_cast<float>(word << 16); }
  SAFE_OPS_INLINE static float high(uint32_t word) { return bit_cast<float>(word & 0xffff0000u); }
  SAFE_OPS_INLINE static uint32_t narrow(float low, float high) {
    return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
  }
};

struct HalfFormat {
  SAFE_OPS_INLINE static float low(uint32_t word) { return __half2float(__ushort_as_half(uint16_t(word))); }
  SAFE_OPS_INLINE static float high(uint32_t word) { return low(word >> 16); }
  SAFE_OPS_INLINE static uint32_t narrow(float low, float high) {
    return bit_cast<uint32_t>(__floats2half2_rn(low, high));
  }
};

// Types rather than aliases, so that a profiler shows these names.
struct Float32 : FullWidth<float, uint32_t> {};
struct Float64 : FullWidth<double, uint64_t> {};
struct BFloat16 : HalfWidth<BFloat16Format> {};
struct Float16 : HalfWidth<HalfFormat> {};

template <class F>
void with_dtype(Dtype dtype, F f) {
  switch (dtype) {
    case Dtype::Float:
      return f(Float32{});
    case Dtype::Double:
      return f(Float64{});
    case Dtype::BFloat16:
      return f(BFloat16{});
    case Dtype::Half:
      return f(Float16{});
  }
}

}  // namespace safe_ops::cuda
