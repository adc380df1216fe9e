// Which channel each lane of a pack belongs to, and that channel's constants.
#pragma once

#include "pack.h"

namespace safe_ops::cuda {

constexpr bool kColumns = kTraits.has(Trait::Columns);

// Follows the channel from one element to the next. It wraps round, so it is valid beyond the tensor too.
struct ChannelCursor {
  Index channel;
  Index left;  // elements of this plane from here on

  SAFE_OPS_INLINE ChannelCursor(const ChannelMap& map, Index at) {
    const Division plane = kColumns ? Division{at, 0} : divide(at, map.inner);
    channel = divide(plane.quotient, map.channels).remainder;
    left = Index(map.inner.divisor) - plane.remainder;
  }

  SAFE_OPS_INLINE void advance(const ChannelMap& map) {
    if (--left > 0) return;
    left = Index(map.inner.divisor);
    if (++channel == Index(map.channels.divisor)) channel = 0;
  }
};

// The first rows of a Real[][channels] table, for one pack. `width` is the number of lanes, or 1 where they share a
// channel. The compiler drops the loads of rows that go unused.
template <int rows, int width = kPlanes ? 1 : kLanes>
class Constants {
 public:
  SAFE_OPS_INLINE Real operator()(int row, int lane) const { return values_[row][width == 1 ? 0 : lane]; }

  SAFE_OPS_INLINE void load(const void* table, const ChannelMap& map, Index at) {
    const Index channels = Index(map.channels.divisor);
    const auto place = [&](int row, Index channel) {
      return static_cast<const Real*>(table) + (row * channels + channel);
    };
    ChannelCursor cursor(map, at);
    if constexpr (kColumns && width > 1) {
#pragma unroll
      for (int row = 0; row < rows; ++row) values_[row] = load_aligned<Array<Real, width>>(place(row, cursor.channel));
    } else {
#pragma unroll
      for (int i = 0; i < width; ++i, cursor.advance(map)) {
#pragma unroll
        for (int row = 0; row < rows; ++row) values_[row][i] = *place(row, cursor.channel);
      }
    }
  }

 private:
  Array<Real, width> values_[rows] = {};
};

}  // namespace safe_ops::cuda
