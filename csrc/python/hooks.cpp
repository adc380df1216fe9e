// The guard's saved-tensor hooks, and the other places where what backward keeps meets Python.
#include <c10/util/ScopeExit.h>
#include <torch/csrc/PyInterpreter.h>
#include <torch/csrc/autograd/functions/tensor.h>
#include <torch/csrc/autograd/python_cpp_function.h>

#include "../intercept/intercept.h"
#include "../launch/devices.h"
#include "../recompute/allocators.h"
#include "../recompute/ledger.h"
#include "../recompute/ref.h"
#include "../saved/claim.h"
#include "../saved/loan.h"
#include "../saved/scope.h"
#include "bindings.h"

namespace safe_ops::python {
namespace {

namespace py = pybind11;
using torch::autograd::SavedVariable;

// The `self` of a pair of hooks.
struct Guard {
  saved::Scope scope;
  py::object settings;
  py::object on_parameter;  // called with the place of a write to a parameter, and whether backward has read the copy
  py::object delegate;      // in place of those two, the unpack hook to call
};

struct Packed {
  std::shared_ptr<recompute::Ref> ref;
  std::shared_ptr<saved::Claim> claim;
  saved::WeakTensor original;
};

template <class T>
T& contents(PyObject* capsule) {
  return *static_cast<T*>(PyCapsule_GetPointer(capsule, nullptr));
}

template <class T>
PyObject* enclose(T value) {
  return PyCapsule_New(new T(std::move(value)), nullptr, [](PyObject* capsule) { delete &contents<T>(capsule); });
}

bool is_parameter(const Tensor& tensor) {
  const at::TensorBase& root = tensor.is_view() ? tensor._base() : tensor;
  PyObject* object = compat::python_object(root.unsafeGetTensorImpl());
  return object && PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(ParameterClass));
}

// A custom Function is owed the very object that it saved, if that is still there and has not been written.
Tensor original_for_function(const Packed& packed) {
  if (!saved::this_thread().unpacked) return {};
  const Tensor original(packed.original.lock());
  const bool is_unchanged = original.defined() && packed.claim && packed.claim->is_untouched(original);
  return is_unchanged ? saved::alias_of(original) : Tensor();
}

bool is_distributed() {
  const py::gil_scoped_acquire locked;
  const auto distributed = py::module_::import("torch.distributed");
  return distributed.attr("is_available")().cast<bool>() && distributed.attr("is_initialized")().cast<bool>();
}

void without_gil(c10::function_ref<void()> wait) {
  std::optional<py::gil_scoped_release> unlocked;
  if (Py_IsInitialized() && PyGILState_Check()) unlocked.emplace();
  wait();
}

// The engine puts back the stack of hooks after each node. A user's code is left alone, since it may use torch.func,
// which refuses to run under hooks.
void reopen(const saved::Scope& scope) {
  const auto& hooks = at::SavedTensorDefaultHooks::get_tls_state();
  if (!at::GradMode::is_enabled() || !hooks.stack.empty() || hooks.disabled_error_message) return;
  const auto node = torch::autograd::get_current_node();
  const auto* wrapper = dynamic_cast<torch::autograd::CopySlices*>(node.get());
  if (!node || compat::has_hooks(*node) || compat::is_custom_function(wrapper ? *wrapper->fn : *node)) return;
  const py::gil_scoped_acquire locked;
  at::SavedTensorDefaultHooks::push_hooks({Py_NewRef(scope.pack), getPyInterpreter()},
                                          {Py_NewRef(scope.unpack), getPyInterpreter()});
}

// These two run for every saved tensor, so they use the C API directly.
PyObject* pack(PyObject* self, PyObject* object) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(THPVariable_Check(object), "expected a tensor");
  const Tensor& tensor = THPVariable_Unpack(object);
  const Guard& guard = contents<Guard>(self);
  saved::ThreadState& thread = saved::this_thread();
  if (const auto place = saved::take_unread_copies()) guard.on_parameter(*place, false);
  const bool has_ended = thread.is_outdated->load(std::memory_order_relaxed) && !saved::current_scope();
  if (tensor.is_cuda() && is_ordinary(tensor)) recompute::allocators::watch_gpus();
  Packed packed{{}, saved::Claim::on(tensor), saved::WeakTensor(tensor.getIntrusivePtr())};
  if (const Tensor snapshot = snapshot_if_deferred(object); snapshot.defined()) {
    packed.ref = recompute::Ref::save(snapshot, /*recompute=*/false, /*exact=*/true);
    return enclose(std::move(packed));
  }
  packed.ref = thread.unread == tensor.unsafeGetTensorImpl()
                   ? recompute::Ref::to_shape(tensor)
                   : recompute::Ref::save(tensor, guard.scope.recompute && !has_ended, /*exact=*/false);
  if (has_ended) packed.ref->retire();
  return enclose(std::move(packed));
  END_HANDLE_TH_ERRORS
}

PyObject* unpack(PyObject* self, PyObject* object) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(PyCapsule_IsValid(object, nullptr), "expected what the pack hook returned");
  const Packed& packed = contents<Packed>(object);
  if (packed.claim) packed.claim->check();
  if (auto* unpacked = saved::this_thread().unpacked) unpacked->push_back(packed.original);
  const Guard& guard = contents<Guard>(self);
  recompute::Ledger::before_node();
  if (guard.scope.recompute) reopen(guard.scope);
  recompute::Ref& ref = *packed.ref;
  Tensor values;
  if (ref.has_original()) {
    values = ref.get();
  } else if (values = original_for_function(packed); !values.defined()) {
    const py::gil_scoped_release unlocked;
    values = ref.get();
  }
  if (!torch::autograd::get_current_graph_task_keep_graph()) ref.retire();
  if (const auto parameter = ref.parameter(); parameter && parameter->overwritten()) {
    guard.on_parameter(parameter->place_of_write(), true);
  }
  return THPVariable_Wrap(std::move(values));
  END_HANDLE_TH_ERRORS
}

PyObject* unpack_for_others(PyObject* self, PyObject* object) {
  return PyObject_CallOneArg(contents<Guard>(self).delegate.ptr(), object);
}

PyMethodDef pack_method{"pack", pack, METH_O, nullptr};
PyMethodDef unpack_method{"unpack", unpack, METH_O, nullptr};
PyMethodDef delegate_method{"unpack", unpack_for_others, METH_O, nullptr};

const Guard* guard_of(PyObject* hook, PyCFunction function) {
  const bool ours = PyCFunction_Check(hook) && PyCFunction_GET_FUNCTION(hook) == function;
  return ours ? &contents<Guard>(PyCFunction_GET_SELF(hook)) : nullptr;
}

py::object bind(PyMethodDef& method, const py::object& self) {
  return py::reinterpret_steal<py::object>(PyCFunction_New(&method, self.ptr()));
}

py::tuple make_hooks(bool route, bool recompute, bool more, bool budget, bool converted, py::object settings,
                     py::object on_parameter) {
  route ? intercept::observe_writes() : intercept::observe_shape_changes();
  if (recompute) intercept::observe_cheap_ops(more, budget);
  const saved::Scope scope{route, recompute, recompute && more, recompute && budget, converted, /*unlock=*/route};
  const auto self =
      py::reinterpret_steal<py::object>(enclose(Guard{scope, std::move(settings), std::move(on_parameter), {}}));
  // A node that a scope has recorded may open it again at any time. There is one pair for each set of settings.
  saved::Scope& made = contents<Guard>(self.ptr()).scope;
  made.pack = bind(pack_method, self).release().ptr();
  made.unpack = bind(unpack_method, self).release().ptr();
  return py::make_tuple(py::handle(made.pack), py::handle(made.unpack));
}

// A delegate's unpack hook, in a form that tells the operators its scope without the GIL.
py::object make_delegate(py::object unpack_hook, bool route, bool unlock, bool replay) {
  const saved::Scope scope{route,  /*recompute=*/false, /*more=*/false, /*budget=*/false, /*converted=*/route,
                           unlock, /*delegated=*/true,  replay};
  return bind(delegate_method,
              py::reinterpret_steal<py::object>(enclose(Guard{scope, {}, {}, std::move(unpack_hook)})));
}

// Under hooks, autograd wraps what is unpacked in a new tensor. Stock gives a custom Function the objects that it
// saved, with their attributes and their .grad, so those are put back wherever they still hold the values.
py::object saved_tensors(py::handle stock_getter, py::handle ctx) {
  std::vector<saved::WeakTensor> originals;
  auto& unpacked_by_thread = saved::this_thread().unpacked;
  const auto restore =
      c10::make_scope_exit([&, outer = std::exchange(unpacked_by_thread, &originals)] { unpacked_by_thread = outer; });
  py::object unpacked = stock_getter(ctx);
  if (originals.empty()) return unpacked;
  py::list tensors(unpacked);
  size_t next = 0;
  for (size_t i = 0; i < tensors.size() && next < originals.size(); ++i) {
    if (tensors[i].is_none()) continue;
    const Tensor original(originals[next++].lock());
    const Tensor& given = THPVariable_Unpack(tensors[i].ptr());
    if (original.defined() && is_ordinary(original) && is_ordinary(given) && saved::is_same_view(original, given) &&
        original.grad_fn() == given.grad_fn()) {
      tensors[i] = py::reinterpret_steal<py::object>(THPVariable_Wrap(original));
    }
  }
  return py::tuple(tensors);
}

py::handle write_locator;

std::optional<std::string> locate_write() {
  // A worker of a thread pool has no Python stack, and its caller may be holding the GIL.
  if (!Py_IsInitialized() || !PyGILState_GetThisThreadState()) return "";
  const py::gil_scoped_acquire locked;
  return write_locator().cast<std::optional<std::string>>();
}

const saved::Scope* scope_of(PyObject* hook) {
  const Guard* guard = guard_of(hook, unpack);
  if (!guard) guard = guard_of(hook, unpack_for_others);
  return guard ? &guard->scope : nullptr;
}

void report_parameter(const saved::Scope& scope, const std::string& place) {
  const py::gil_scoped_acquire locked;
  try {
    guard_of(scope.unpack, unpack)->on_parameter(place, true);
  } catch (py::error_already_set& error) {  // the engine carries only this kind of error to its caller unchanged
    error.restore();
    python_error carried;
    carried.persist();
    throw std::move(carried);
  }
}

std::vector<SavedVariable*> saved_variables_of(torch::autograd::Node& node) {
  if (const auto* in_place_on_view = dynamic_cast<torch::autograd::CopySlices*>(&node)) {
    return in_place_on_view->fn ? saved_variables_of(*in_place_on_view->fn) : std::vector<SavedVariable*>();
  }
  const py::gil_scoped_acquire locked;
  const auto object = py::reinterpret_steal<py::object>(torch::autograd::functionToPyObject(node.getptr()));
  if (!object) throw py::error_already_set();
  std::vector<SavedVariable*> found;
  for (py::handle saved : py::module_::import("safe_ops._torch").attr("raw_saved_tensors")(object)) {
    found.push_back(saved.cast<SavedVariable*>());
  }
  return found;
}

}  // namespace

void bind_hooks(py::module_& module) {
  saved::host.scope_of = &scope_of;
  saved::host.is_parameter = &is_parameter;
  saved::host.python_alone_holds = &python_alone_holds;
  saved::host.without_gil = &without_gil;
  saved::host.reopen = &reopen;
  saved::host.report_parameter = &report_parameter;
  saved::host.is_distributed = &is_distributed;
  saved::host.saved_variables_of = &saved_variables_of;
  module.def("make_hooks", &make_hooks);
  module.def("is_routing", &saved::routing);
  module.def("make_delegate", &make_delegate);
  module.def("is_intercepted", &is_intercepted);
  module.def("as_if_intercepted", [](bool intercepted, py::handle function, py::handle argument) {
    const AsIfIntercepted as_if(intercepted);
    return function(argument);
  });
  module.def("saved_tensors", torch::wrap_pybind_function(&saved_tensors));
  module.def("settings_of", [](py::handle hook) {
    const Guard* guard = guard_of(hook.ptr(), pack);
    return guard ? guard->settings : py::none();
  });
  module.def("set_write_locator", [](py::object locator) {
    write_locator = locator.release();
    saved::host.locate_write = &locate_write;
  });
  py::class_<saved::Loan>(module, "Loan")
      .def(py::init<>())
      .def("lend", &saved::Loan::lend)
      .def("begin_replay", &saved::Loan::begin_replay)
      .def("redeem",
           torch::wrap_pybind_function([](const saved::Loan& loan, const Tensor& t) { return loan.redeem(t); }));
  module.def("bytes_copied", &saved::bytes_copied);
}

}  // namespace safe_ops::python
