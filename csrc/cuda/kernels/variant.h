// What is fixed for the one kernel that is being compiled: its dtype, the lanes of a pack, and its traits.
#pragma once

#include "../../math/stage.h"
#include "../arguments.h"
#include "dtypes.h"

namespace safe_ops::cuda {

using D = SAFE_OPS_DTYPE;
using Real = D::V;
constexpr int kLanes = SAFE_OPS_LANES;
constexpr Traits kTraits = Traits() SAFE_OPS_WITH_TRAITS;
constexpr bool kGeneral = kTraits.has(Trait::General), kPlanes = kTraits.has(Trait::Planes);
constexpr bool kManyStages = kGeneral || kTraits.has(Trait::Chain);

template <Trait trait>
constexpr bool kMayHave = kGeneral || kTraits.has(trait);

// Whether a call or a stage has a trait. `actual` is looked at only where the traits leave the answer open.
template <Trait trait>
SAFE_OPS_INLINE bool has(bool actual) {
  return kMayHave<trait> && (!kManyStages || actual);
}

template <bool wide>
struct Unsigned {
  using Type = uint32_t;
};

template <>
struct Unsigned<true> {
  using Type = uint64_t;
};

using Index = Unsigned<kGeneral>::Type;

struct Division {
  Index quotient, remainder;
};

// Exact for every n whose top bit is clear.
SAFE_OPS_INLINE Division divide(Index n, const Divider& by) {
  const Index high = kGeneral ? Index(__umul64hi(n, by.multiplier)) : __umulhi(uint32_t(n), by.narrow_multiplier);
  const Index quotient = (high + n) >> by.shift;
  return {quotient, n - quotient * Index(by.divisor)};
}

SAFE_OPS_INLINE Index thread_in_grid() {
  return Index(blockIdx.x) * blockDim.x + threadIdx.x;
}

constexpr unsigned kWholeWarp = 0xffffffffu;

}  // namespace safe_ops::cuda
