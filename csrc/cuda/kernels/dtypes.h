// The four dtypes: the arithmetic that math::StageMath asks for, and how their bits turn into Reals.
#pragma once

#include "../../math/portable.h"

namespace safe_ops::cuda {

// Registers, as long as every index is known at compile time: loops over one must be unrolled.
template <class T, int size>
struct Array {
  T items[size];
  SAFE_OPS_INLINE T& operator[](int i) { return items[i]; }
  SAFE_OPS_INLINE const T& operator[](int i) const { return items[i]; }
};

template <class To, class From>
SAFE_OPS_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// `Bits` is the unsigned integer as wide as an element.
template <class Real, class BitsType>
struct Arithmetic {
  using V = Real;
  using Bits = BitsType;
  static constexpr bool kIsDouble = sizeof(Real) == 8, kRoundingKeepsSign = true;

  SAFE_OPS_INLINE static V splat(double v) { return V(v); }
  SAFE_OPS_INLINE static V fma(V a, V b, V c) { return ::fma(a, b, c); }
  SAFE_OPS_INLINE static V exp(V v) { return ::exp(v); }
  SAFE_OPS_INLINE static V expm1(V v) { return ::expm1(v); }
  SAFE_OPS_INLINE static V erfc(V v) { return ::erfc(v); }
  SAFE_OPS_INLINE static V select(bool chosen, V yes, V no) { return chosen ? yes : no; }
  SAFE_OPS_INLINE static V at_least(V v, V low) { return low > v ? low : v; }
  SAFE_OPS_INLINE static V at_most(V v, V high) { return high < v ? high : v; }
};

template <class Real, class Bits>
struct FullWidth : Arithmetic<Real, Bits> {
  SAFE_OPS_INLINE static Real round(Real v) { return v; }
  SAFE_OPS_INLINE static Real widen(Bits bits) { return bit_cast<Real>(bits); }

  template <int lanes, class Words>
  SAFE_OPS_INLINE static Array<Real, lanes> unpack(const Words& words) {
    return bit_cast<Array<Real, lanes>>(words);
  }

  template <class Words, int lanes>
  SAFE_OPS_INLINE static Words pack(const Array<Real, lanes>& values) {
    return bit_cast<Words>(values);
  }
};

// A `Format` converts two values at a time, which takes one instruction from sm_80 on.
template <class Format>
struct HalfWidth : Arithmetic<float, uint16_t> {
  template <int lanes, class Words>
  SAFE_OPS_INLINE static Array<float, lanes> unpack(const Words& words) {
    Array<float, lanes> values;
#pragma unroll
    for (int i = 0; i < lanes; ++i) values[i] = Format::widen_both(words[i / 2])[i % 2];
    return values;
  }

  template <class Words, int lanes>
  SAFE_OPS_INLINE static Words pack(const Array<float, lanes>& values) {
    Words words;
#pragma unroll
    for (int i = 0; i < lanes / 2; ++i) words[i] = Format::narrow(values[2 * i], values[2 * i + 1]);
    return words;
  }
};

struct Float32 : FullWidth<float, uint32_t> {};
struct Float64 : FullWidth<double, uint64_t> {};

struct BFloat16 : HalfWidth<BFloat16> {
  SAFE_OPS_INLINE static float widen(uint16_t bits) { return bit_cast<float>(uint32_t(bits) << 16); }

  SAFE_OPS_INLINE static Array<float, 2> widen_both(uint32_t word) {
    return {{bit_cast<float>(word << 16), bit_cast<float>(word & 0xffff0000u)}};
  }

  SAFE_OPS_INLINE static float round(float v) { return bit_cast<float>(narrow(0, v)); }

  SAFE_OPS_INLINE static uint32_t narrow(float low, float high) {
#if __CUDA_ARCH__ >= 800
    uint32_t word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
#else
    const auto to_nearest_even = [](float v) {
      const uint32_t bits = bit_cast<uint32_t>(v);
      return v != v ? 0x7fffu : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    };
    return to_nearest_even(low) | to_nearest_even(high) << 16;
#endif
  }
};

struct Float16 : HalfWidth<Float16> {
  static constexpr bool kRoundingKeepsSign = false;

  SAFE_OPS_INLINE static float widen(uint16_t bits) {
    float v;
    asm("cvt.f32.f16 %0, %1;" : "=f"(v) : "h"(bits));
    return v;
  }

  SAFE_OPS_INLINE static Array<float, 2> widen_both(uint32_t word) {
    uint16_t low, high;
    asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(word));
    return {{widen(low), widen(high)}};
  }

  SAFE_OPS_INLINE static float round(float v) { return widen(narrow(v)); }

  SAFE_OPS_INLINE static uint16_t narrow(float v) {
    uint16_t bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(v));
    return bits;
  }

  SAFE_OPS_INLINE static uint32_t narrow(float low, float high) {
#if __CUDA_ARCH__ >= 800
    uint32_t word;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
#else
    return narrow(low) | uint32_t(narrow(high)) << 16;
#endif
  }
};

}  // namespace safe_ops::cuda
