// Which scope the current thread is in, as its innermost saved-tensor hooks tell.
#pragma once

#include <atomic>

#include "host.h"

namespace safe_ops::saved {

// What guard(), patch() or a converted model asks for, while an entry of the hooks' stack is the innermost one.
struct Scope {
  bool route = false;      // stock operators go to ours
  bool recompute = false;  // recipes stand in for saved tensors
  bool more = false;       // also for the outputs of convolutions and matrix products
  bool converted = false;  // it is a converted model's, whose inputs may have been saved outside any scope
  bool unlock = false;     // locked views may be written
  bool delegated = false;  // the entry is a delegate for someone else's hooks
  bool replay = false;     // those hooks belong to a checkpoint's replay
};

// Another thread sets this when it has closed one of this thread's scopes: only the owner can change the stack.
inline const std::shared_ptr<std::atomic<bool>>& outdated_flag() {
  thread_local const auto flag = std::make_shared<std::atomic<bool>>(false);
  return flag;
}

// The sequence number that the next node had when this thread's outermost scope opened.
inline thread_local uint64_t scope_began_at = 0;

inline const Scope* current_scope() {
  PyObject* hook = compat::top_unpack_hook();
  if (hook && outdated_flag()->load(std::memory_order_relaxed)) {
    outdated_flag()->store(false);
    host.refresh_scopes();
    hook = compat::top_unpack_hook();
  }
  return hook ? host.scope_of(hook) : nullptr;
}

inline bool scope_has(bool Scope::* setting) {
  const Scope* scope = current_scope();
  return scope && scope->*setting;
}

// A checkpoint's replay must save what its forward pass saved. So under other hooks nothing may depend on what else
// is alive, which rules out recipes and the chaining of nodes. Stock checks no version there either.
inline bool under_other_hooks() {
  const Scope* scope = current_scope();
  return scope ? scope->delegated : compat::top_unpack_hook() != nullptr;
}

inline bool routing() {
  return scope_has(&Scope::route);
}

inline bool recomputing() {
  return scope_has(&Scope::recompute);
}

}  // namespace safe_ops::saved
