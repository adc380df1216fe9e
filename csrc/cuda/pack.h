// Moving a pack between registers and a tensor.
//
// Packs are counted from the tensor's first element. One moves in a single 128-bit access if it is whole and
// the tensor is aligned, and an element at a time otherwise. No pointer is __restrict__ and no load takes the
// read-only path, because a call may write over its input.
#pragma once

#include "dtypes.h"

namespace safe_ops::cuda {

// The pack that starts at element `at`, of which `count` lanes lie inside the tensor.
struct Span {
  int64_t at;
  int count;
};

template <class D>
SAFE_OPS_DEVICE int clamp_to_lanes(int64_t count) {
  return count >= D::kLanes ? D::kLanes : count > 0 ? int(count) : 0;
}

template <class D>
SAFE_OPS_DEVICE Span span_at(int64_t at, int64_t numel) {
  return {at, clamp_to_lanes<D>(numel - at)};
}

SAFE_OPS_DEVICE bool has_lane(unsigned lanes, int lane) {
  return lanes >> lane & 1;
}

SAFE_OPS_DEVICE bool is_aligned(const void* pointer) {
  return reinterpret_cast<uintptr_t>(pointer) % sizeof(Pack) == 0;
}

SAFE_OPS_DEVICE Pack load_aligned(const void* from) {
  const uint4 words = *static_cast<const uint4*>(from);
  return {{words.x, words.y, words.z, words.w}};
}

// Lanes outside the tensor are zero.
template <class D>
SAFE_OPS_DEVICE Pack load(const void* tensor, Span span) {
  using Bits = typename D::Bits;
  const Bits* elements = static_cast<const Bits*>(tensor);
  if (span.count == D::kLanes && is_aligned(tensor)) return load_aligned(elements + span.at);
  if (span.count == 0) return {};
  Array<Bits, D::kLanes> lanes;
#pragma unroll
  for (int i = 0; i < D::kLanes; ++i) lanes[i] = i < span.count ? elements[span.at + i] : Bits(0);
  return bit_cast<Pack>(lanes);
}

template <class D>
SAFE_OPS_DEVICE void store(void* tensor, Span span, const Pack& pack) {
  using Bits = typename D::Bits;
  Bits* elements = static_cast<Bits*>(tensor);
  if (span.count == D::kLanes && is_aligned(tensor)) {
    // As an intrinsic, because the compiler may split a plain assignment to share code with the other branch.
    __stwb(reinterpret_cast<uint4*>(elements + span.at), make_uint4(pack[0], pack[1], pack[2], pack[3]));
    return;
  }
  const auto lanes = bit_cast<Array<Bits, D::kLanes>>(pack);
#pragma unroll
  for (int i = 0; i < D::kLanes; ++i) {
    if (i < span.count) elements[span.at + i] = lanes[i];
  }
}

}  // namespace safe_ops::cuda
