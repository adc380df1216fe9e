// What safe_ops/_holders needs in order to find out which tensors a forward hook has kept, and to let Triton read.
#include "../saved/holders.h"

#include "../compat/autograd.h"
#include "../intercept/intercept.h"
#include "../launch/devices.h"
#include "../saved/claim.h"
#include "../saved/reading.h"
#include "../saved/watch.h"
#include "bindings.h"

namespace safe_ops::python {
namespace {

namespace py = pybind11;

const Tensor* ordinary_tensor(py::handle object) {
  if (!THPVariable_Check(object.ptr())) return nullptr;
  const Tensor& tensor = THPVariable_Unpack(object.ptr());
  return tensor.defined() && is_ordinary(tensor) && !tensor.is_inference() ? &tensor : nullptr;
}

// How many references Python code has to an object, and, for a tensor, how many tensors that we do not know of share
// its storage, and its version.
std::tuple<int64_t, int64_t, uint32_t> references(py::handle object) {
  const Tensor* tensor = ordinary_tensor(object);
  if (!tensor) return {Py_REFCNT(object.ptr()), 0, 0};
  // A tensor holds its Python object for as long as C++ holds the tensor.
  const bool held_natively = compat::native_references(tensor->unsafeGetTensorImpl()) > 0;
  return {Py_REFCNT(object.ptr()) - held_natively,
          saved::owners_of(saved::storage_of(*tensor)) - saved::holders_on(*tensor), tensor->_version()};
}

void hold(const Tensor& tensor, bool detached) {
  intercept::observe_writes();
  saved::add_holder(tensor, detached);
}

// A module's input as it is before the call, for its forward hooks, in case the module overwrites it.
class Snapshot {
 public:
  explicit Snapshot(const Tensor& tensor)
      : alias_(py::cast(saved::alias_of(tensor))), storage_(saved::storage_of(tensor)), geometry_(tensor) {
    const auto* meta = torch::autograd::impl::get_autograd_meta(tensor);
    if (meta && meta->grad_fn_) history_ = torch::autograd::impl::gradient_edge(tensor);
    hold(values(), /*detached=*/true);
  }

  // If `tensor` is that input, and a write which stock refuses has changed it, this is what it was.
  std::optional<Tensor> in_place_of(const Tensor& tensor) const {
    if (!is_ordinary(tensor) || saved::storage_of(tensor) != storage_ || values().is_alias_of(tensor)) return {};
    if (tensor.sizes() != geometry_.sizes() || tensor.strides() != geometry_.strides() ||
        tensor.storage_offset() != geometry_.storage_offset()) {
      return {};
    }
    return history_.is_valid() ? torch::autograd::make_variable(values(), history_) : values();
  }

 private:
  const Tensor& values() const { return THPVariable_Unpack(alias_.ptr()); }

  py::object alias_;  // held as a hook would hold it
  const c10::StorageImpl* storage_;
  at::TensorGeometry geometry_;
  torch::autograd::Edge history_;
};

}  // namespace

void bind_holders(py::module_& module) {
  module.def("references", &references);
  module.def("add_holder", [](py::handle object, bool detached) {
    if (const Tensor* tensor = ordinary_tensor(object)) hold(*tensor, detached);
  });
  module.def("note_held", &saved::Claim::note_held);
  module.def("any_watched", [](const py::list& values) {
    return std::any_of(values.begin(), values.end(), [](py::handle value) {
      const Tensor* tensor = ordinary_tensor(value);
      const saved::Lock held = saved::lock_barriers();
      const saved::Barrier* barrier = tensor ? saved::Barrier::find(saved::storage_of(*tensor)) : nullptr;
      return barrier && barrier->is_up();
    });
  });
  module.def("while_reading", [](const py::list& values, py::handle function) {
    saved::Reading reading;
    for (const py::handle value : values) {
      if (const Tensor* tensor = ordinary_tensor(value)) reading.add(*tensor);
    }
    return function();
  });
  module.def("shares_storage", [](py::handle a, py::handle b) {
    return ordinary_tensor(a) && ordinary_tensor(b) && ordinary_tensor(a)->is_alias_of(*ordinary_tensor(b));
  });
  py::class_<Snapshot>(module, "_Snapshot").def("in_place_of", &Snapshot::in_place_of);
  module.def("snapshot", torch::wrap_pybind_function([](py::handle object) {
               const Tensor* tensor = ordinary_tensor(object);
               return tensor ? std::make_unique<Snapshot>(*tensor) : nullptr;
             }));
}

}  // namespace safe_ops::python
