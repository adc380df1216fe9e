// All that one thread knows of the step that it is in.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include "barrier.h"

namespace safe_ops::autograd {
struct Savers;
}

namespace safe_ops::saved {

// Whose code a backward pass is running.
enum class Reader { Hook, BuiltinNode, CustomFunction, Replay };

struct Running {
  int backward = -1;
  Reader node = Reader::Hook;
};

// See `with_optional_workspaces` in recompute/allocators.h.
struct Workspaces {
  size_t optional_above = SIZE_MAX, first_refused = 0;
};

struct ThreadState {
  // Another thread sets this when it has closed one of this thread's scopes: only the owner can change the stack.
  const std::shared_ptr<std::atomic<bool>> is_outdated = std::make_shared<std::atomic<bool>>(false);
  uint64_t scope_began_at = 0;  // the sequence number that the next node had when the outermost scope opened

  // What its mutable accesses have set off since it last saved a tensor. They may turn out to have written nothing.
  std::vector<std::weak_ptr<Watch>> unconfirmed;
  std::vector<std::weak_ptr<Claim>> unsettled;

  bool in_ruled_operator = false;
  std::optional<bool>
      replay_routes;  // while a recipe is replayed, whether its operator first ran in a scope that routes
  const c10::TensorImpl* unread = nullptr;  // the argument of the running operator that backward will not read
  Workspaces workspaces;

  int latest_backward = -1;                        // the pass in which it last read a saved tensor
  std::vector<WeakTensor>* unpacked = nullptr;     // while a custom Function unpacks, the tensors that it saved
  std::shared_ptr<const autograd::Savers> savers;  // see autograd/sparing.cpp
  Running running;                                 // this and the rest: see late_reads.cpp
  int reported_backward = -1;
  uint32_t observed_calls = 0;
};

inline ThreadState& this_thread() {
  thread_local ThreadState state;
  return state;
}

}  // namespace safe_ops::saved
