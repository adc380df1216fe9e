// Lets an operator that only reads a tensor take a mutable pointer to it, without setting off its barrier.
#pragma once

#include "barrier.h"

namespace safe_ops::saved {

class Reading {
 public:
  Reading() = default;
  Reading(const Reading&) = delete;
  Reading& operator=(const Reading&) = delete;

  void add(const at::Tensor& tensor) {
    const Lock held = lock_barriers();
    Barrier* barrier = Barrier::find(storage_of(tensor));
    if (barrier && barrier->is_up()) paused_.emplace_back(Barrier::acquire(tensor))->pause();
  }

  ~Reading() {
    for (Barrier* barrier : paused_) {
      Lock held = lock_barriers();
      barrier->resume();
      barrier->release(held);
    }
  }

 private:
  c10::SmallVector<Barrier*, 8> paused_;
};

}  // namespace safe_ops::saved
