// What Python can see and set of recomputation.
#include "../recompute/packed.h"
#include "../recompute/policy.h"
#include "../recompute/rules.h"
#include "../saved/barrier.h"
#include "bindings.h"

namespace safe_ops::python {

void bind_recipes(pybind11::module_& module) {
  using recompute::Event;
  module.def("rebuilds", [] { return recompute::counts[size_t(Event::Rebuilt)].load(); });
  module.def("recipe_counts", [] {
    pybind11::dict found;
    for (size_t i = 0; i < size_t(Event::Count); ++i) found[recompute::name_of(Event(i))] = recompute::counts[i].load();
    return found;
  });
  module.def("bytes_held", [](c10::Device device) {
    const saved::Held held = saved::bytes_held(device);
    return std::pair(held.parameters, held.others);
  });
  module.def("judge", [](bool on_gpu, int64_t bytes, int64_t elements, int64_t newly_kept,
                         std::pair<double, double> added, std::pair<double, double> all, bool may_be_shared) {
    const auto hardware = on_gpu ? recompute::Hardware::Gpu : recompute::Hardware::Cpu;
    const recompute::Offer offer{
        hardware, bytes, elements, newly_kept, {added.first, added.second}, {all.first, all.second}};
    return recompute::name_of(recompute::policy::judge(offer, may_be_shared));
  });
  module.def("gpu_speeds", [] {
    const auto& speeds = recompute::policy::speeds_of(recompute::Hardware::Gpu);
    return std::pair(speeds.flops, speeds.launch);
  });
  module.def("rules", [] {
    pybind11::dict found;
    for (const auto& [op, rule] : recompute::ruled_operators())
      found[c10::toString(op.operator_name()).c_str()] = rule->name;
    return found;
  });
  // For the check of a GPU's kernels, which must not rest on stock's. Any pooling has the input's size and stride 1.
  module.def("packed_and_unpacked", [](const Tensor& tensor, int64_t kernel) {
    const auto windows = windows_of(tensor, tensor, 2, kernel, 1, kernel / 2, 1);
    const auto packed = tensor.scalar_type() == at::kLong ? recompute::pack_window_indices(tensor, windows)
                                                          : recompute::pack_zeros_and_ones(tensor);
    TORCH_CHECK(packed.recipe, "it cannot be packed");
    std::vector<Tensor> inputs{packed.bits};
    return packed.recipe->run(inputs, Layout::like(tensor));
  });
  module.def("set_verifying", [](bool on) { return recompute::verifying.exchange(on); });
  module.def("set_marking", [](bool on) { return recompute::marking.exchange(on); });
  module.def("set_smallest_tagged", [](int64_t bytes) { return recompute::smallest_tagged.exchange(bytes); });
  module.def("set_smallest_launched", [](int64_t bytes) { return recompute::smallest_launched.exchange(bytes); });
  module.def("set_smallest_fused", [](int64_t elements) { return smallest_fused.exchange(elements); });
}

}  // namespace safe_ops::python
