// Which scope the current thread is in, as its innermost saved-tensor hooks tell.
#pragma once

#include "host.h"
#include "thread_state.h"

namespace safe_ops::saved {

// What guard(), patch() or a converted model asks for, while an entry of the hooks' stack is the innermost one.
struct Scope {
  bool route = false;      // stock operators go to ours
  bool recompute = false;  // recipes stand in for saved tensors
  bool more = false;       // also for the outputs of convolutions and matrix products
  bool budget = false;     // or as the budget in force needs, on the devices that can have one
  bool converted = false;  // it is a converted model's, whose inputs may have been saved outside any scope
  bool unlock = false;     // locked views may be written
  bool delegated = false;  // the entry is a delegate for someone else's hooks
  bool replay = false;     // those hooks belong to a checkpoint's replay
  PyObject *pack = nullptr, *unpack = nullptr;  // unless it is delegated; they are never freed
};

inline const Scope* current_scope() {
  PyObject* hook = compat::top_unpack_hook();
  if (hook && this_thread().is_outdated->load(std::memory_order_relaxed)) {
    this_thread().is_outdated->store(false);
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

// For the kernels below autograd, which a replay reaches too. It must take the one that the forward pass took.
inline bool routing_below() {
  const std::optional<bool> replay = this_thread().replay_routes;
  return replay ? *replay : routing();
}

inline bool recomputing() {
  return scope_has(&Scope::recompute);
}

}  // namespace safe_ops::saved
