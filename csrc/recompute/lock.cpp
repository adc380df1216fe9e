#include "lock.h"

#include <pthread.h>

#include <thread>

#include "../saved/host.h"
#include "ref.h"

namespace safe_ops::recompute {
namespace {

struct Shared {
  // A child process must not inherit the lock from a thread that does not exist there. These handlers come later than
  // those of the barriers' lock, and so run first.
  Shared() {
    pthread_atfork([] { get().lock(); }, [] { get().unlock(); }, [] { get().unlock(); });
  }

  // It is never destroyed, because tensors are still being freed while the process exits.
  static Shared& get() {
    static Shared& shared = *new Shared;
    return shared;
  }

  void lock() {
    if (owner.load(std::memory_order_relaxed) != std::this_thread::get_id()) {
      // The holder may be waiting for the GIL.
      if (!mutex.try_lock()) saved::host.without_gil([&] { mutex.lock(); });
      owner.store(std::this_thread::get_id(), std::memory_order_relaxed);
    }
    ++depth;
  }

  void unlock() {
    if (--depth > 0) return;
    owner.store({}, std::memory_order_relaxed);
    mutex.unlock();
  }

  saved::SpinMutex mutex;
  std::atomic<std::thread::id> owner{};
  int64_t depth = 0;
  std::vector<Ref*> leaving;
};

}  // namespace

LedgerLock::LedgerLock() {
  Shared::get().lock();
}

LedgerLock::~LedgerLock() {
  Shared& shared = Shared::get();
  c10::SmallVector<std::unique_ptr<Ref>, 4> gone;  // freed after the lock
  while (shared.depth == 1 && !shared.leaving.empty()) {
    Ref& ref = *gone.emplace_back(shared.leaving.back());
    shared.leaving.pop_back();
    ref.leave();
  }
  shared.unlock();
}

bool LedgerLock::is_held() {
  return Shared::get().owner.load(std::memory_order_relaxed) == std::this_thread::get_id();
}

void LedgerLock::dispose(Ref* ref) {
  const LedgerLock lock;
  Shared::get().leaving.push_back(ref);
}

}  // namespace safe_ops::recompute
