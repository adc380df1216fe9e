// The thread's stack of saved-tensor hooks. Each call is one step for Python, which Ctrl-C cannot cut in half.
#include <ATen/SequenceNumber.h>
#include <torch/csrc/PyInterpreter.h>

#include "../recompute/ledger.h"
#include "../saved/scope.h"
#include "bindings.h"

namespace safe_ops::python {
namespace {

namespace py = pybind11;
using Entry = std::pair<py::object, py::object>;

std::vector<Entry> hook_stack() {
  std::vector<Entry> entries;
  const auto object = [](const c10::SafePyObject& hook) {
    return py::reinterpret_borrow<py::object>(hook.ptr(getPyInterpreter()));
  };
  for (auto stack = at::SavedTensorDefaultHooks::get_tls_state().stack; !stack.empty(); stack.pop()) {
    entries.emplace_back(object(stack.top().first), object(stack.top().second));
  }
  return {entries.rbegin(), entries.rend()};
}

void set_hook_stack(std::vector<Entry> entries) {
  const std::vector<Entry> old = hook_stack();  // freed last, since that may run Python code
  if (old.empty() || !saved::host.scope_of(old.front().second.ptr()))
    saved::this_thread().scope_began_at = at::sequence_number::peek();
  if (entries.empty()) recompute::Ledger::after_scope();
  for (size_t i = 0; i < old.size(); ++i) at::SavedTensorDefaultHooks::pop_hooks();
  for (auto& [pack, unpack] : entries) {
    at::SavedTensorDefaultHooks::lazy_initialize();
    at::SavedTensorDefaultHooks::push_hooks({pack.release().ptr(), getPyInterpreter()},
                                            {unpack.release().ptr(), getPyInterpreter()});
  }
}

py::handle scope_refresher;

}  // namespace

void bind_stack(py::module_& module) {
  module.def("hook_stack", &hook_stack);
  module.def("set_hook_stack", torch::wrap_pybind_function(&set_hook_stack));
  module.def("thread_waker", [](py::object refresh) {
    if (!scope_refresher) scope_refresher = refresh.release();
    saved::host.refresh_scopes = [] {
      const py::gil_scoped_acquire locked;
      scope_refresher();
    };
    return py::cpp_function([flag = saved::this_thread().is_outdated] { flag->store(true); });
  });
}

}  // namespace safe_ops::python
