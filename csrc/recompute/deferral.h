// Choosing the operators whose results are not computed, because the budget has no room for them.
//
// safe_ops/_deferred makes such a result, and sees every operator that reads it.
#pragma once

#include <c10/util/FunctionRef.h>

#include <map>

#include "growth.h"

namespace safe_ops::recompute {

inline std::atomic<int64_t> smallest_deferred{1 << 20};

// False if this torch lacks what safe_ops/_deferred needs.
inline std::atomic<bool> can_defer{true};

// While one lives, backward defers the gradients that have this many elements, in the nodes up to its latest reader's.
class DeferredSize {
 public:
  explicit DeferredSize(int64_t elements);
  DeferredSize(const DeferredSize&) = delete;
  ~DeferredSize();

  void note_read();  // by the operator whose node was made last
  static bool has(int64_t elements, uint64_t sequence);

 private:
  std::multimap<int64_t, uint64_t>::iterator entry_;
};

// Whether any operator could be deferred here and now. This is all that code with no budget pays for.
bool may_defer();

// Whether the running node might have a gradient of that many elements deferred.
bool may_defer_gradient(int64_t elements, uint64_t sequence);

// Defers the operator on the stack, or else lets `run` compute it.
void defer_or_run(Growth growth, const c10::OperatorHandle& op, torch::jit::Stack& stack,
                  c10::function_ref<void()> run);

// Call when a step's graph has been freed.
void forget_wide_sizes();

// Whether a result of this size would not fit beside its gradient.
bool is_too_large(c10::Device device, int64_t bytes);

}  // namespace safe_ops::recompute
