// What the lower layers need from Python. The bindings fill it in when the module is imported.
#pragma once

#include <c10/util/FunctionRef.h>

#include <optional>
#include <string>
#include <vector>

#include "../compat/autograd.h"

namespace safe_ops::saved {

struct Scope;

// The moment at which a step was furthest over its budget, in bytes.
struct Overshoot {
  int64_t peak = 0;
  int64_t saved = 0;      // what backward was keeping, besides parameters
  int64_t requested = 0;  // by the allocation that made the peak
};

struct Host {
  // The scope that an unpack hook stands for, or null for someone else's hook. It needs no GIL.
  const Scope* (*scope_of)(PyObject* unpack_hook) = nullptr;

  // Whether a tensor is an nn.Parameter, or a view of one. It needs no GIL.
  bool (*is_parameter)(const at::Tensor& tensor) = nullptr;

  // Whether a parameter has that many detached aliases which nothing but Python holds.
  bool (*python_alone_holds)(const at::Tensor& parameter, int64_t count) = nullptr;

  // Whether this process is in a process group.
  bool (*is_distributed)() = nullptr;

  // Lets go of the GIL, if this thread has it, while it waits.
  void (*without_gil)(c10::function_ref<void()> wait) = nullptr;

  // Call as a node of a scope begins. If the pass is to be differentiated, the scope holds again until the node ends.
  void (*reopen)(const Scope& scope) = nullptr;

  // Warns or raises, as the scope's settings say, since backward needs a parameter that was overwritten there.
  void (*report_parameter)(const Scope& scope, const std::string& place) = nullptr;

  // For a budget: a GPU's allocated bytes, the most that a device can give in all, and the warning that it was not met.
  int64_t (*bytes_allocated)(c10::Device device) = nullptr;
  int64_t (*bytes_available)(c10::Device device, int64_t used) = nullptr;
  void (*warn_of_overshoot)(c10::Device device, int64_t limit, Overshoot overshoot) = nullptr;

  // A deferred tensor with the same values, which has the operator that it is given to deferred.
  at::Tensor (*seed)(const at::Tensor& tensor) = nullptr;

  // Computes a deferred tensor, and lets native code reach its memory. It leaves any other tensor alone.
  void (*give_memory)(const at::Tensor& tensor) = nullptr;

  // Brings this thread's stack of hooks in step with its scopes.
  void (*refresh_scopes)() = nullptr;

  // The tensors that a stock or Python node has saved, which only its Python object lists.
  std::vector<compat::SavedVariable*> (*saved_variables_of)(compat::Node& node) = nullptr;

  // The place of the write that is about to hit a watched parameter. It gives nothing if the writer manages that
  // memory itself, and must not be made to keep a copy.
  std::optional<std::string> (*locate_write)() = nullptr;
};

inline Host host;

}  // namespace safe_ops::saved
