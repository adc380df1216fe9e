#include "caches.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <string>

namespace safe_ops::cpu {
namespace {

constexpr int64_t kMiB = 1 << 20;
constexpr int64_t kUsualPrivateBytes = kMiB, kUsualSharedBytes = 32 * kMiB;

// A virtual machine is told of the whole last level, though it shares that with cores that it cannot see.
constexpr int64_t kMostSharedBytes = 3 * kMiB;  // for each thread

// Even one thread has more of the last level than its share. Many have several, none of which serves them all.
constexpr int kFewestCaches = 2, kMostCaches = 16;

// As Linux gives it for the first core, or else `usual`.
int64_t bytes_at(int level, int64_t usual) {
  for (int index = 0;; ++index) {
    const std::string folder = "/sys/devices/system/cpu/cpu0/cache/index" + std::to_string(index);
    int64_t found = 0, kibibytes = 0;
    if (!(std::ifstream(folder + "/level") >> found)) return usual;
    if (found == level && std::ifstream(folder + "/size") >> kibibytes && kibibytes > 0) return kibibytes << 10;
  }
}

}  // namespace

int64_t private_cache_bytes() {
  static const int64_t bytes = bytes_at(2, kUsualPrivateBytes);
  return bytes;
}

int64_t cached_bytes(int threads) {
  static const int64_t cores = std::max<int64_t>(sysconf(_SC_NPROCESSORS_ONLN), 1);
  static const int64_t each =
      private_cache_bytes() + std::min(bytes_at(3, kUsualSharedBytes) / cores, kMostSharedBytes);
  return each * std::clamp(threads, kFewestCaches, kMostCaches);
}

}  // namespace safe_ops::cpu
