// How much the caches of this machine hold.
#pragma once

#include <cstdint>

namespace safe_ops::cpu {

// The second-level cache, which is a core's own.
int64_t private_cache_bytes();

// What these threads can count on finding again in any level.
int64_t cached_bytes(int threads);

}  // namespace safe_ops::cpu
