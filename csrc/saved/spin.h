// A lock for what is taken dozens of times for each saved tensor, held briefly, and seldom wanted by two threads.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>

namespace safe_ops::saved {

// Letting go is a plain store, where std::mutex takes an atomic exchange to learn whether anyone sleeps.
class SpinMutex {
 public:
  bool try_lock() { return !is_taken_.exchange(true, std::memory_order_acquire); }
  void unlock() { is_taken_.store(false, std::memory_order_release); }

  void lock() {
    constexpr int kMostYields = 64;
    for (int tries = 0; !try_lock(); tries += tries < kMostYields)
      tries < kMostYields ? std::this_thread::yield() : std::this_thread::sleep_for(std::chrono::microseconds(20));
  }

 private:
  std::atomic<bool> is_taken_{false};
};

}  // namespace safe_ops::saved
