// Scratch memory for each thread. Included through isa.h.
#pragma once

#include "plan.h"

namespace safe_ops::cpu {
namespace {

// The threads' parts lie pages apart: a prefetcher that strays into a neighbour's lines takes them from it.
template <class T>
class PerThread {
 public:
  PerThread(const Plan& plan, int64_t count, Workspace& workspace)
      : stride_(plan.threads > 1 ? round_up(count + 8192 / sizeof(T), 16) : count),
        data_(allocate<T>(workspace, stride_ * (plan.threads - 1) + count)) {}

  T* operator[](int thread) const { return data_ + stride_ * thread; }

 private:
  int64_t stride_;
  T* data_;
};

}  // namespace
}  // namespace safe_ops::cpu
