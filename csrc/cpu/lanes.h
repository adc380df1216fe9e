// Moving one vector, or its mask bits, between registers and a tensor. Included through isa.h.
#pragma once

#include "simd.h"

namespace safe_ops::cpu {
namespace {

// A full vector, starting at element `at`.
template <class S>
struct Whole {
  using V = typename S::V;
  static constexpr int count = S::kLanes;
  int64_t at;

  SAFE_OPS_INLINE V load(const void* tensor) const {
    return S::unpack(read<typename S::Packed>(static_cast<const typename S::Element*>(tensor) + at));
  }
  SAFE_OPS_INLINE void store(void* tensor, typename S::Packed value) const {
    write(static_cast<typename S::Element*>(tensor) + at, value);
  }
  SAFE_OPS_INLINE V keep(V v) const { return v; }
  SAFE_OPS_INLINE uint32_t bits(typename S::Condition condition) const { return sign_bits(condition); }
};

// The last `count` elements of a run. The other lanes hold whatever follows, until keep() zeroes them.
template <class S>
struct Part {
  using V = typename S::V;
  using Element = typename S::Element;
  int64_t at;
  int count;
  bool room;  // a whole vector from `at` lies inside the tensor

  SAFE_OPS_INLINE V load(const void* tensor) const {
    if (room) return Whole<S>{at}.load(tensor);
    Element staged[S::kLanes] = {};
    copy(staged, static_cast<const Element*>(tensor) + at);
    return Whole<S>{0}.load(staged);
  }
  SAFE_OPS_INLINE void store(void* tensor, typename S::Packed value) const {
    Element staged[S::kLanes];
    write(staged, value);
    copy(static_cast<Element*>(tensor) + at, staged);
  }
  SAFE_OPS_INLINE V keep(V v) const { return S::from_bits((1u << count) - 1) ? v : V{}; }
  SAFE_OPS_INLINE uint32_t bits(typename S::Condition condition) const {
    return sign_bits(condition) & ((1u << count) - 1);
  }

 private:
  // One move for each set bit of the count: masked stores are slow on AVX2, and absent for 16-bit lanes.
  template <int width = S::kLanes / 2>
  SAFE_OPS_INLINE void copy(Element* to, const Element* from) const {
    if (count & width) {
      std::memcpy(to, from, width * sizeof(Element));
      to += width, from += width;
    }
    if constexpr (width > 1) copy<width / 2>(to, from);
  }
};

struct Nothing {
  SAFE_OPS_INLINE void operator()() const {}
};

// Calls body(lanes) for each vector of the elements [begin, end) of a tensor that has `numel`, and pause() at
// least once every 32 elements. Only `hot` loops are unrolled, which keeps the build short.
template <class S, bool hot, class Body, class Pause = Nothing>
SAFE_OPS_INLINE void each_vector(int64_t begin, int64_t end, int64_t numel, Body body, Pause pause = {}) {
  if constexpr (hot && S::kTuned) {
    for (const int64_t last = end - 32; begin <= last; begin += 32) {
#pragma GCC unroll 4
      for (int lane = 0; lane < 32; lane += S::kLanes) body(Whole<S>{begin + lane});
      pause();
    }
    for (const int64_t last = end - S::kLanes; begin <= last; begin += S::kLanes) body(Whole<S>{begin});
  } else {
    for (const int64_t last = end - S::kLanes; begin <= last; begin += S::kLanes) {
      body(Whole<S>{begin});
      pause();
    }
  }
  if (begin < end) body(Part<S>{begin, int(end - begin), begin + S::kLanes <= numel});
  pause();
}

template <class S>
SAFE_OPS_INLINE typename S::Condition read_mask(const uint8_t* mask, int64_t at) {
  return S::from_bits(read<uint32_t>(mask + (at >> 3)) >> (at & 7));
}

// Appends bits to a mask from a byte boundary on, and touches no byte beyond the last bit.
class MaskWriter {
 public:
  SAFE_OPS_INLINE MaskWriter(uint8_t* mask, int64_t begin) : next_(mask ? mask + begin / 8 : nullptr) {}

  SAFE_OPS_INLINE void append(uint32_t bits, int count) {
    pending_ |= uint64_t(bits) << filled_;
    filled_ += count;
  }

  // Must follow every 32 bits at the most.
  SAFE_OPS_INLINE void drain() {
    if (filled_ >= 32) {
      write(next_, uint32_t(pending_));
      next_ += 4, pending_ >>= 32, filled_ -= 32;
    }
  }

  SAFE_OPS_INLINE void flush() {
    for (; filled_ > 0; filled_ -= 8, pending_ >>= 8) *next_++ = uint8_t(pending_);
  }

 private:
  uint8_t* next_;
  uint64_t pending_ = 0;
  int filled_ = 0;
};

}  // namespace
}  // namespace safe_ops::cpu
