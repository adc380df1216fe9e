// Moving a pack between registers and a tensor.
//
// Packs are counted from the tensor's first element. One moves in a single access, unless the kernel is general and
// the pack is cut short or unaligned. No pointer is __restrict__ and no load takes the read-only path, because a call
// may write over its input.
#pragma once

#include "variant.h"

namespace safe_ops::cuda {

using Bits = D::Bits;
using Lanes = Array<Real, kLanes>;

// A pack stays as words until it is used, so a load does not stall its thread.
constexpr int kWords = kLanes * sizeof(Bits) / sizeof(uint32_t);
using Pack = Array<uint32_t, kWords>;

SAFE_OPS_INLINE Lanes unpack(const Pack& words) {
  return D::unpack<kLanes>(words);
}

SAFE_OPS_INLINE Pack pack(const Lanes& values) {
  return D::pack<Pack>(values);
}

// The pack that starts at element `at`, of which `count` lanes lie inside the tensor.
struct Span {
  Index at;
  int count;
};

SAFE_OPS_INLINE int lanes_before(Index end, Index at) {
  return at < end ? int(min(end - at, Index(kLanes))) : 0;
}

// Where all packs are whole, one beyond the tensor is moved back into it, so that no load needs a test.
SAFE_OPS_INLINE Span span_at(Index at, Index numel) {
  if (kGeneral) return {at, lanes_before(numel, at)};
  return {min(at, numel - kLanes), at < numel ? kLanes : 0};
}

SAFE_OPS_INLINE bool has_lane(unsigned lanes, int lane) {
  return lanes >> lane & 1;
}

SAFE_OPS_INLINE bool moves_whole(const void* tensor, Span span) {
  return !kGeneral || (span.count == kLanes && reinterpret_cast<uint64_t>(tensor) % sizeof(Pack) == 0);
}

template <class T>
SAFE_OPS_INLINE T load_aligned(const void* from) {
  if constexpr (sizeof(T) == sizeof(uint4)) {
    return bit_cast<T>(uint4(*static_cast<const uint4*>(from)));
  } else {
    return bit_cast<T>(uint2(*static_cast<const uint2*>(from)));
  }
}

// As an intrinsic, because the compiler may split a plain assignment to share code with another branch.
template <class T>
SAFE_OPS_INLINE void store_aligned(void* to, const T& words) {
  if constexpr (sizeof(T) == sizeof(uint4)) {
    __stwb(static_cast<uint4*>(to), bit_cast<uint4>(words));
  } else {
    __stwb(static_cast<uint2*>(to), bit_cast<uint2>(words));
  }
}

// Lanes outside the tensor hold anything.
SAFE_OPS_INLINE Pack load(const void* tensor, Span span) {
  const Bits* elements = static_cast<const Bits*>(tensor) + span.at;
  if (moves_whole(tensor, span)) return load_aligned<Pack>(elements);
  Array<Bits, kLanes> lanes;
#pragma unroll
  for (int i = 0; i < kLanes; ++i) lanes[i] = i < span.count ? elements[i] : Bits(0);
  return bit_cast<Pack>(lanes);
}

SAFE_OPS_INLINE void store(void* tensor, Span span, const Pack& words) {
  if (span.count == 0) return;
  Bits* elements = static_cast<Bits*>(tensor) + span.at;
  if (moves_whole(tensor, span)) return store_aligned(elements, words);
  const auto lanes = bit_cast<Array<Bits, kLanes>>(words);
#pragma unroll
  for (int i = 0; i < kLanes; ++i) {
    if (i < span.count) elements[i] = lanes[i];
  }
}

}  // namespace safe_ops::cuda
