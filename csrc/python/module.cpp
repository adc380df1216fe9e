#include "../cpu/backends.h"
#include "../cuda/gpu.h"
#include "../launch/families.h"
#include "../launch/launch.h"
#include "bindings.h"

PYBIND11_MODULE(_C, module) {
  using namespace safe_ops;
  python::bind_ops(module);
  python::bind_hooks(module);
  python::bind_stack(module);
  python::bind_holders(module);
  python::bind_recipes(module);
  python::bind_budget(module);
  python::bind_deferred(module);

  // Back ends cross into Python as addresses.
  module.def("cpu_backends", [] {
    pybind11::dict found;
    for (const Backend* backend : cpu::supported_backends())
      found[backend->name()] = reinterpret_cast<uintptr_t>(backend);
    return found;
  });
  module.def("cuda_backend", [](const std::string& driver, int device, pybind11::object compile) {
    const pybind11::handle kept = compile.release();
    return reinterpret_cast<uintptr_t>(cuda::make_backend(driver, device, [kept](const std::string& name) {
      const pybind11::gil_scoped_acquire locked;
      return kept(name).cast<std::optional<std::string>>();
    }));
  });
  module.def("set_backend", [](c10::Device device, uintptr_t backend) {
    set_backend(device, reinterpret_cast<const Backend*>(backend));
  });
  module.def("backend_name", [](c10::Device device) {
    return is_open(device) ? std::optional<std::string>(backend_for(device)->name()) : std::nullopt;
  });
  module.def("on_first_use", [](const std::string& type, pybind11::object callback) {
    static pybind11::handle callbacks[2];
    const c10::Device device(type);
    callbacks[device.is_cuda()] = callback.release();
    on_first_use(device.type(), [](c10::Device used) {
      const pybind11::gil_scoped_acquire locked;
      return callbacks[used.is_cuda()](used).cast<bool>();
    });
  });
  module.def("before_each_family", [](const std::string& type, pybind11::object callback) {
    static pybind11::handle callbacks[2];
    const c10::Device device(type);
    if (callback.is_none()) return before_each_family(device.type(), nullptr);
    callbacks[device.is_cuda()] = callback.release();
    before_each_family(device.type(), [](c10::Device used, c10::ScalarType dtype, const char* family, bool general) {
      const pybind11::gil_scoped_acquire locked;
      return callbacks[used.is_cuda()](used, dtype, family, general).cast<std::optional<bool>>();
    });
  });
  module.def("activations", [] {
    pybind11::dict parameter_counts;
#define SAFE_OPS_ROW(kind, name, count, ...) parameter_counts[name] = count;
    SAFE_OPS_ACTIVATIONS(SAFE_OPS_ROW)
#undef SAFE_OPS_ROW
    return parameter_counts;
  });
  module.def("kernel_calls", &Launch::count);
  module.def("bytes_moved", &Launch::bytes_moved);
}
