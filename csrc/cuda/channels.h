// Which channel each lane of a pack belongs to, and that channel's constants.
#pragma once

#include "divider.h"
#include "pack.h"

namespace safe_ops::cuda {

struct ChannelMap {
  Divider inner, channels;
  explicit ChannelMap(const Shape& shape) : inner(shape.inner), channels(shape.channels) {}
};

// Follows the channel from one element to the next. It wraps round, so it is valid beyond the tensor too.
struct ChannelCursor {
  int64_t channel;
  int64_t left;  // elements of this plane from here on

  SAFE_OPS_DEVICE ChannelCursor(const ChannelMap& map, int64_t at) {
    const auto [plane, offset] = map.inner.divide(at);
    channel = map.channels.divide(plane).remainder;
    left = map.inner.divisor() - offset;
  }

  SAFE_OPS_DEVICE void advance(const ChannelMap& map) {
    if (--left > 0) return;
    left = map.inner.divisor();
    if (++channel == map.channels.divisor()) channel = 0;
  }
};

// The first rows of a Real[][channels] table, for one pack. `width` is the number of lanes, or 1 where they
// are known to share a channel.
template <class D, int rows, int width = D::kLanes>
class Constants {
 public:
  using Real = typename D::Real;

  SAFE_OPS_DEVICE Real operator()(int row, int lane) const { return values_[row][width == 1 ? 0 : lane]; }

  SAFE_OPS_DEVICE void load(const void* table, const ChannelMap& map, int64_t at) {
    const Real* first_row = static_cast<const Real*>(table);
    const int64_t channels = map.channels.divisor();
    const ChannelCursor cursor(map, at);
    if (width == 1 || cursor.left >= width) {
      broadcast(first_row + cursor.channel, channels);
    } else if (map.inner.divisor() == 1 && channels % width == 0 && is_aligned(table)) {
      load_consecutive(first_row + cursor.channel, channels);
    } else {
      gather(first_row, map, cursor);
    }
  }

 private:
  SAFE_OPS_DEVICE void broadcast(const Real* column, int64_t channels) {
#pragma unroll
    for (int row = 0; row < rows; ++row) {
      const Real value = column[row * channels];
#pragma unroll
      for (int i = 0; i < width; ++i) values_[row][i] = value;
    }
  }

  SAFE_OPS_DEVICE void load_consecutive(const Real* column, int64_t channels) {
    constexpr int per_pack = sizeof(Pack) / sizeof(Real);
#pragma unroll
    for (int row = 0; row < rows; ++row) {
#pragma unroll
      for (int first = 0; first + per_pack <= width; first += per_pack) {
        const auto part = bit_cast<Array<Real, per_pack>>(load_aligned(column + row * channels + first));
#pragma unroll
        for (int i = 0; i < per_pack; ++i) values_[row][first + i] = part[i];
      }
    }
  }

  SAFE_OPS_DEVICE void gather(const Real* first_row, const ChannelMap& map, ChannelCursor cursor) {
#pragma unroll
    for (int i = 0; i < width; ++i, cursor.advance(map)) {
      const Real* column = first_row + cursor.channel;
#pragma unroll
      for (int row = 0; row < rows; ++row) values_[row][i] = *column, column += map.channels.divisor();
    }
  }

  Real values_[rows][width] = {};
};

}  // namespace safe_ops::cuda
