// Vectors, and all that differs between instruction sets. Written with the vector extensions of GCC and Clang;
// intrinsics appear only where those have no spelling or compile badly. Included through isa.h.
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

// The lanes of a vector that a comparison chose, or that have their bit set in a word.
template <class Condition, class V>
SAFE_OPS_INLINE V select(Condition chosen, V yes, V no) {
  return chosen ? yes : no;
}

template <class Condition, size_t... lane>
SAFE_OPS_INLINE Condition has_bit(uint32_t bits, std::index_sequence<lane...>) {
  constexpr Condition weights{(1 << lane)...};
  return (std::decay_t<decltype(weights[0])>(bits) & weights) == weights;
}

template <class V>
SAFE_OPS_INLINE V select(uint32_t bits, V yes, V no) {
  return has_bit<decltype(yes < no)>(bits, std::make_index_sequence<sizeof(V) / sizeof(yes[0])>{}) ? yes : no;
}

#if SAFE_OPS_VECTOR_BYTES == 64

SAFE_OPS_INLINE F32 select(uint32_t bits, F32 yes, F32 no) {
  asm("" : "+v"(yes));  // or this becomes a masked load, which cannot start until the bits are known
  return _mm512_mask_blend_ps(bits, no, yes);
}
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
  const U32 scatter = U32{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} << 16;
  return (U32)_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, (__m512i)scatter, _mm512_castsi256_si512((__m256i)v));
}
SAFE_OPS_INLINE U16 high_halves(U32 v) {
  const U32 gather = 0x00030001 + U32{0, 1, 2, 3, 4, 5, 6, 7} * 0x00040004;
  return (U16)_mm512_castsi512_si256(_mm512_permutexvar_epi16((__m512i)gather, (__m512i)v));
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

// Stores an aligned vector without first fetching its cache line, and without keeping it in the cache.
template <class Packed>
SAFE_OPS_INLINE void stream(void* to, Packed value) {
#if SAFE_OPS_VECTOR_BYTES > 16
  if constexpr (sizeof value == 64) _mm512_stream_si512(static_cast<__m512i*>(to), (__m512i)value);
  if constexpr (sizeof value == 32) _mm256_stream_si256(static_cast<__m256i*>(to), (__m256i)value);
  if constexpr (sizeof value == 16) _mm_stream_si128(static_cast<__m128i*>(to), (__m128i)value);
#else
  write(to, value);
#endif
}

// Other threads are sure to see what was streamed only after this.
SAFE_OPS_INLINE void finish_streaming() {
#if SAFE_OPS_VECTOR_BYTES > 16
  _mm_sfence();
#endif
}

}  // namespace
}  // namespace safe_ops::cpu
