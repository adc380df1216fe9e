// One vector of each dtype, held as float (double for float64). Written with the vector extensions of GCC and
// Clang; intrinsics appear only where those have no spelling or compile badly. Included through isa.h.
#pragma once

namespace safe_ops::cpu {
namespace {

#define SAFE_OPS_LAMBDA __attribute__((always_inline))

constexpr int kVectorBytes = SAFE_OPS_VECTOR_BYTES;

typedef float F32 __attribute__((vector_size(kVectorBytes)));
typedef double F64 __attribute__((vector_size(kVectorBytes)));
typedef int32_t I32 __attribute__((vector_size(kVectorBytes)));
typedef int64_t I64 __attribute__((vector_size(kVectorBytes)));
typedef uint32_t U32 __attribute__((vector_size(kVectorBytes)));
typedef uint16_t U16 __attribute__((vector_size(kVectorBytes / 2)));

template <class To>
SAFE_OPS_INLINE To read(const void* from) {
  To value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class From>
SAFE_OPS_INLINE void write(void* to, From value) {
  std::memcpy(to, &value, sizeof value);
}

template <class V>
SAFE_OPS_INLINE V first_if_greater(V a, V b) {
  return a > b ? a : b;
}

template <class V>
SAFE_OPS_INLINE V first_if_less(V a, V b) {
  return a < b ? a : b;
}

#if SAFE_OPS_VECTOR_BYTES == 64

SAFE_OPS_INLINE F32 fused_multiply_add(F32 a, F32 b, F32 c) {
  return _mm512_fmadd_ps(a, b, c);
}
SAFE_OPS_INLINE F64 fused_multiply_add(F64 a, F64 b, F64 c) {
  return _mm512_fmadd_pd(a, b, c);
}
SAFE_OPS_INLINE F32 first_if_greater(F32 a, F32 b) {
  return _mm512_max_ps(a, b);
}
SAFE_OPS_INLINE F32 first_if_less(F32 a, F32 b) {
  return _mm512_min_ps(a, b);
}
SAFE_OPS_INLINE uint32_t sign_bits(I32 v) {
  return _mm512_movepi32_mask((__m512i)v);
}
SAFE_OPS_INLINE uint32_t sign_bits(I64 v) {
  return _mm512_movepi64_mask((__m512i)v);
}
SAFE_OPS_INLINE U32 to_high_halves(U16 v) {
  return (U32)_mm512_cvtepu16_epi32((__m256i)v) << 16;
}
SAFE_OPS_INLINE U16 high_halves(U32 v) {
  return __builtin_convertvector(v >> 16, U16);
}
SAFE_OPS_INLINE F32 from_half(U16 v) {
  return _mm512_cvtph_ps((__m256i)v);
}
SAFE_OPS_INLINE U16 to_half(F32 v) {
  return (U16)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
}

#elif SAFE_OPS_VECTOR_BYTES == 32

SAFE_OPS_INLINE F32 fused_multiply_add(F32 a, F32 b, F32 c) {
  return _mm256_fmadd_ps(a, b, c);
}
SAFE_OPS_INLINE F64 fused_multiply_add(F64 a, F64 b, F64 c) {
  return _mm256_fmadd_pd(a, b, c);
}
SAFE_OPS_INLINE F32 first_if_greater(F32 a, F32 b) {
  return _mm256_max_ps(a, b);
}
SAFE_OPS_INLINE F32 first_if_less(F32 a, F32 b) {
  return _mm256_min_ps(a, b);
}
SAFE_OPS_INLINE uint32_t sign_bits(I32 v) {
  return _mm256_movemask_ps((__m256)v);
}
SAFE_OPS_INLINE uint32_t sign_bits(I64 v) {
  return _mm256_movemask_pd((__m256d)v);
}
SAFE_OPS_INLINE U32 to_high_halves(U16 v) {  // the broadcast is free when v comes from memory
  const U32 scatter = 0x0100ffff + U32{0, 1, 2, 3, 4, 5, 6, 7} * 0x02020000;
  return (U32)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)v), (__m256i)scatter);
}
SAFE_OPS_INLINE U16 high_halves(U32 v) {
  const __m256i gather = _mm256_set1_epi64x(0x0f0e0b0a07060302);
  return (U16)_mm256_castsi256_si128(_mm256_permute4x64_epi64(_mm256_shuffle_epi8((__m256i)v, gather), 0x08));
}
SAFE_OPS_INLINE F32 from_half(U16 v) {
  return _mm256_cvtph_ps((__m128i)v);
}
SAFE_OPS_INLINE U16 to_half(F32 v) {
  return (U16)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
}

#else

template <class V>
SAFE_OPS_INLINE V fused_multiply_add(V a, V b, V c) {
  return a * b + c;
}

SAFE_OPS_INLINE uint32_t sign_bits(I32 v) {
#ifdef __x86_64__
  return _mm_movemask_ps((__m128)v);
#else
  const I32 bits = v & I32{1, 2, 4, 8};
  return bits[0] + bits[1] + bits[2] + bits[3];
#endif
}
SAFE_OPS_INLINE uint32_t sign_bits(I64 v) {
  return (v[0] & 1) | (v[1] & 2);
}
SAFE_OPS_INLINE U32 to_high_halves(U16 v) {
  return __builtin_convertvector(v, U32) << 16;
}
SAFE_OPS_INLINE U16 high_halves(U32 v) {
  return __builtin_convertvector(v >> 16, U16);
}

SAFE_OPS_INLINE F32 from_half(U16 half) {
  const U32 bits = __builtin_convertvector(half, U32);
  const I32 magnitude = (I32)(bits & 0x7fff);
  const I32 subnormal = (I32)(__builtin_convertvector(magnitude, F32) * 0x1p-24f);
  const I32 normal = (magnitude << 13) + (112 << 23);
  const I32 value = magnitude < 0x400 ? subnormal : (magnitude < 0x7c00 ? normal : normal | 0x7f800000);
  return (F32)((U32)value | (bits & 0x8000) << 16);
}

SAFE_OPS_INLINE U16 to_half(F32 v) {
  const I32 magnitude = (I32)v & 0x7fffffff;
  // Adding 0.5 leaves a tiny value's multiple of 2^-24 in the low bits, rounded by the hardware.
  const I32 subnormal = (I32)((F32)magnitude + 0.5f) - 0x3f000000;
  const I32 normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const I32 special = 0x7c00 | ((magnitude > 0x7f800000) & 0x200);
  const I32 half = magnitude < (113 << 23) ? subnormal : (magnitude < (143 << 23) ? normal : special);
  return high_halves((U32)half << 16 | ((U32)v & 0x80000000));
}

#endif

// The arithmetic that csrc/math asks for, and lane-wise helpers.
template <class Real_, class V_, class Condition_>
struct Arithmetic {
  using Real = Real_;
  using V = V_;
  using Condition = Condition_;
  static constexpr int kLanes = sizeof(V) / sizeof(Real);
  static constexpr bool kRoundingKeepsSign = true;
  static constexpr bool kTuned = kVectorBytes > 16 && sizeof(Real) == 4;  // worth more code: see each_vector

  SAFE_OPS_INLINE static V splat(Real value) { return value - V{}; }
  SAFE_OPS_INLINE static V fma(V a, V b, V c) { return fused_multiply_add(a, b, c); }
  SAFE_OPS_INLINE static V at_least(V v, V low) { return first_if_greater(low, v); }
  SAFE_OPS_INLINE static V at_most(V v, V high) { return first_if_less(high, v); }

  SAFE_OPS_INLINE static V exp(V v) {
    if constexpr (std::is_same_v<Real, double>) {
      for (int lane = 0; lane < kLanes; ++lane) v[lane] = std::exp(v[lane]);
      return v;
    } else {
      // e^v = 2^n * e^r with |r| <= ln(2) / 2. At the upper clamp n is 128, whose power has the bits of inf.
      v = at_most(at_least(v, splat(-87.f)), splat(89.f));
      const V magic = splat(0x1.8p23f + 127);  // adding it rounds to an integer, and biases the exponent
      const V biased = fma(v, splat(1.44269504f), magic);
      const V n = biased - magic;
      const V r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), v));
      // A minimax fit, with relative error 1e-7, grouped so that few operations wait for one another.
      const V square = r * r, power = (V)((U32)biased << 23);
      const V tail = fma(fma(splat(0.00831250782f), r, splat(0.0418902727f)), square,
                         fma(splat(0.166671151f), r, splat(0.499992307f)));
      return fma(tail, square, r + splat(1.f)) * power;
    }
  }

  // Where bit `lane` of `bits` is set.
  SAFE_OPS_INLINE static Condition from_bits(uint32_t bits) {
    using Integer = std::conditional_t<sizeof(Real) == 4, int32_t, int64_t>;
    constexpr Condition weights = lane_weights(std::make_index_sequence<kLanes>{});
    return (Integer(bits) & weights) == weights;
  }

  SAFE_OPS_INLINE static Real sum(V v) {
    Real lanes[kLanes];
    write(lanes, v);
#pragma GCC unroll 4
    for (int width = kLanes / 2; width > 0; width /= 2) {
#pragma GCC unroll 8
      for (int lane = 0; lane < width; ++lane) lanes[lane] += lanes[lane + width];
    }
    return lanes[0];
  }

 private:
  template <size_t... lane>
  SAFE_OPS_INLINE static constexpr Condition lane_weights(std::index_sequence<lane...>) {
    return Condition{(1 << lane)...};
  }
};

// A dtype adds: Element (its storage), Packed (one vector of those), and conversions. `pack_exact` is for
// values that are already rounded.
template <class Real, class V, class Condition>
struct FullPrecision : Arithmetic<Real, V, Condition> {
  using Element = Real;
  using Packed = V;
  SAFE_OPS_INLINE static V unpack(V v) { return v; }
  SAFE_OPS_INLINE static V pack(V v) { return v; }
  SAFE_OPS_INLINE static V pack_exact(V v) { return v; }
  SAFE_OPS_INLINE static V round(V v) { return v; }
};

struct Float : FullPrecision<float, F32, I32> {};
struct Double : FullPrecision<double, F64, I64> {};

struct BFloat16 : Arithmetic<float, F32, I32> {
  using Element = uint16_t;
  using Packed = U16;
  SAFE_OPS_INLINE static V unpack(U16 v) { return (V)to_high_halves(v); }
  SAFE_OPS_INLINE static U16 pack(V v) { return high_halves(to_nearest_even(v)); }
  SAFE_OPS_INLINE static U16 pack_exact(V v) { return high_halves((U32)v); }
  SAFE_OPS_INLINE static V round(V v) { return (V)(to_nearest_even(v) & 0xffff0000); }

 private:
  // NaN survives because none has a payload in its low half: see math::plain.
  SAFE_OPS_INLINE static U32 to_nearest_even(V v) { return (U32)v + 0x7fff + ((U32)v >> 16 & 1); }
};

struct Half : Arithmetic<float, F32, I32> {
  using Element = uint16_t;
  using Packed = U16;
  static constexpr bool kRoundingKeepsSign = false;
  static constexpr bool kTuned = false;
  SAFE_OPS_INLINE static V unpack(U16 v) { return from_half(v); }
  SAFE_OPS_INLINE static U16 pack(V v) { return to_half(v); }
  SAFE_OPS_INLINE static U16 pack_exact(V v) { return to_half(v); }
  SAFE_OPS_INLINE static V round(V v) { return from_half(to_half(v)); }
};

template <class F>
void with_dtype(Dtype dtype, F f) {
  switch (dtype) {
    case Dtype::Float:
      return f(Float{});
    case Dtype::Double:
      return f(Double{});
    case Dtype::BFloat16:
      return f(BFloat16{});
    case Dtype::Half:
      return f(Half{});
  }
}

}  // namespace
}  // namespace safe_ops::cpu
