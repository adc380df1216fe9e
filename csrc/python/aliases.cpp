// Finds the detached aliases of a parameter that Python alone holds, such as the entries of a `state_dict`.
//
// They look like DLPack exports, and without this every model whose `state_dict` is alive would lose its recipes for
// casts of weights. Only the garbage collector can list them, so what it has shown is remembered.
#include <unordered_map>

#include "../launch/devices.h"
#include "../saved/barrier.h"
#include "../saved/host.h"
#include "bindings.h"

namespace safe_ops::python {
namespace {

namespace py = pybind11;

struct Aliases {
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;  // which keeps its address from being used again
  std::vector<saved::WeakTensor> found;
  int64_t sought_in_vain = 0;  // how many a search has failed to find, and so is not made for again
};

// By the storage of a parameter. The GIL guards it.
auto& aliases = *new std::unordered_map<const c10::StorageImpl*, Aliases>;

Aliases& aliases_of(const Tensor& parameter) {
  return aliases.try_emplace(saved::storage_of(parameter), Aliases{parameter.storage().getWeakStorageImpl()})
      .first->second;
}

void note(const py::list& objects) {
  std::vector<const Tensor*> detached;
  for (const py::handle object : objects) {
    if (!PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(THPVariableClass))) continue;
    const Tensor& tensor = THPVariable_Unpack(object.ptr());
    if (!tensor.defined() || !is_ordinary(tensor) || tensor.is_view()) continue;
    saved::host.is_parameter(tensor) ? void(aliases_of(tensor)) : detached.push_back(&tensor);
  }
  for (const Tensor* tensor : detached) {
    const auto entry = aliases.find(saved::storage_of(*tensor));
    if (entry == aliases.end()) continue;
    auto& found = entry->second.found;
    const auto is_outdated = [&](const saved::WeakTensor& each) {
      return each.expired() || each._unsafe_get_target() == tensor->unsafeGetTensorImpl();
    };
    found.erase(std::remove_if(found.begin(), found.end(), is_outdated), found.end());
    found.emplace_back(tensor->getIntrusivePtr());
  }
}

// The old objects are many, and are searched only if a collection has added to them since the last time.
void search() {
  for (auto each = aliases.begin(); each != aliases.end();)
    each = each->second.storage.expired() ? aliases.erase(each) : std::next(each);
  static int64_t searched_at = -1;
  const auto gc = py::module_::import("gc");
  const py::list statistics = gc.attr("get_stats")();
  const int64_t now = statistics[1]["collections"].cast<int64_t>() + statistics[2]["collections"].cast<int64_t>();
  if (std::exchange(searched_at, now) != now) return note(gc.attr("get_objects")());
  for (const int generation : {0, 1}) note(gc.attr("get_objects")(generation));
}

}  // namespace

bool python_alone_holds(const Tensor& parameter, int64_t count) {
  const py::gil_scoped_acquire locked;
  Aliases& known = aliases_of(parameter);
  const auto are_found = [&] {
    return count <= std::count_if(known.found.begin(), known.found.end(), [&](const saved::WeakTensor& each) {
             const Tensor alias(each.lock());
             return alias.defined() && alias.is_alias_of(parameter) &&
                    compat::native_references(alias.unsafeGetTensorImpl()) == 1;
           });
  };
  if (are_found()) return true;
  if (known.sought_in_vain == count) return false;
  search();
  known.sought_in_vain = are_found() ? 0 : count;
  return known.sought_in_vain == 0;
}

}  // namespace safe_ops::python
