// A stack that can be left and resumed.
//
// ucontext only starts a fiber. Its own switch makes a system call, which would be most of a kernel's time,
// so later switches use the compiler's setjmp.
#pragma once

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <cstddef>
#include <new>

namespace emulation {

class Fiber {
 public:
  // Stands for the stack of whoever switches away from it.
  Fiber() = default;

  // `body` must never return.
  explicit Fiber(void (*body)()) : body_(body), size_(kStackBytes) {
    void* memory = mmap(nullptr, kGuardBytes + size_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED || mprotect(memory, kGuardBytes, PROT_NONE)) throw std::bad_alloc();
    stack_ = static_cast<char*>(memory) + kGuardBytes;
    // Stacks that all start at the same offset in a page would compete for the same lines of the cache.
    size_ -= made_++ % 64 * 64;
  }

  __attribute__((noinline, no_sanitize_address)) void switch_to(Fiber& next) {
    if (__builtin_setjmp(registers_) == 0) {
      from_ = this, to_ = &next;
#ifdef __SANITIZE_ADDRESS__
      __sanitizer_start_switch_fiber(&fake_stack_, next.stack_, next.size_);
#endif
      next.enter();
    }
    arrive();
  }

 private:
  static constexpr size_t kStackBytes = 128 << 10, kGuardBytes = 64 << 10;

  __attribute__((noinline, no_sanitize_address)) void enter() {
    if (!body_ || started_) __builtin_longjmp(registers_, 1);
    started_ = true;
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = const_cast<void*>(stack_);
    context.uc_stack.ss_size = size_;
    makecontext(&context, start, 0);
    setcontext(&context);
  }

  static void start() {
    arrive();
    to_->body_();
  }

  __attribute__((no_sanitize_address)) static void arrive() {
#ifdef __SANITIZE_ADDRESS__
    __sanitizer_finish_switch_fiber(to_->fake_stack_, &from_->stack_, &from_->size_);
#endif
  }

  static inline Fiber *from_, *to_;
  static inline size_t made_;
  void (*body_)() = nullptr;
  bool started_ = false;
  const void* stack_ = nullptr;
  size_t size_ = 0;
  void* fake_stack_ = nullptr;
  void* registers_[5] = {};
};

}  // namespace emulation
