// Integer arithmetic for every back end.
#pragma once

#include "portable.h"

namespace safe_ops {

SAFE_OPS_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) {
  return (a + b - 1) / b;
}

SAFE_OPS_INLINE constexpr int64_t round_up(int64_t a, int64_t multiple) {
  return ceil_div(a, multiple) * multiple;
}

// One bit for each of a vector's first `count` lanes.
SAFE_OPS_INLINE constexpr uint32_t first_lanes(int count) {
  return (1u << count) - 1;
}

}  // namespace safe_ops
