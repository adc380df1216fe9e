// What Python can see and set of a budget, and what a budget asks of Python.
#include "../recompute/budget.h"

#include "../recompute/lock.h"
#include "../saved/host.h"
#include "bindings.h"

namespace safe_ops::python {
namespace {

namespace py = pybind11;
using recompute::Budget;
using recompute::LedgerLock;

template <class Result, class... Arguments>
Result ask(const char* function, Arguments... arguments) {
  const py::gil_scoped_acquire locked;
  return py::module_::import("safe_ops._guard.budget").attr(function)(arguments...).template cast<Result>();
}

py::dict totals() {
  using namespace py::literals;
  const Budget::Totals all = (LedgerLock(), Budget::totals);
  return py::dict("dropped"_a = all.dropped, "dropped_bytes"_a = all.dropped_bytes, "rebuilt"_a = all.rebuilt,
                  "failures"_a = all.failures, "overshoots"_a = all.overshoots, "forward_time"_a = all.forward_time,
                  "rebuild_time"_a = all.rebuild_time, "deferred"_a = all.deferred, "tiles"_a = all.tiles,
                  "whole"_a = all.whole, "limit"_a = all.limit);
}

}  // namespace

void bind_budget(py::module_& module) {
  saved::host.bytes_allocated = [](c10::Device device) { return ask<int64_t>("allocated", device); };
  saved::host.bytes_available = [](c10::Device device, int64_t used) {
    return ask<int64_t>("available", device, used);
  };
  saved::host.warn_of_overshoot = [](c10::Device device, int64_t limit, saved::Overshoot overshoot) {
    ask<void>("warn_of_overshoot", device, limit, overshoot.peak, overshoot.saved, overshoot.requested);
  };
  py::class_<Budget, std::shared_ptr<Budget>>(module, "Budget")
      .def(py::init<std::optional<int64_t>>())
      .def("impose", &Budget::impose)
      .def("include", [](Budget& budget, const std::vector<at::Tensor>& tensors) {
        const LedgerLock lock;
        for (const at::Tensor& tensor : tensors) budget.include(tensor);
      });
  module.def("budget_totals", &totals);
}

}  // namespace safe_ops::python
