// Puts an Overwrite round every operator that writes, and has no other kernel of ours in front of it.
#include "../autograd/overwrite.h"
#include "in_front.h"
#include "intercept.h"

namespace safe_ops::intercept {
namespace {

// A composite operator comes by way of its parts. The others that are left out change no values.
bool writes(const c10::OperatorHandle& op) {
  return op.operator_name().getNamespace() == "aten" && op.schema().is_mutable() &&
         op.hasKernelForDispatchKey(c10::DispatchKey::Autograd) &&
         !op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) && !op.hasTag(at::Tag::inplace_view);
}

bool is_in_place(const c10::OperatorHandle& op) {
  const c10::Argument& first = op.schema().arguments().front();
  return op.operator_name().name.back() == '_' && first.type()->kind() == c10::TypeKind::TensorType &&
         is_written(first);
}

// For `out=` and the foreach operators, which may not write to a locked view.
void around_other_writes(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const auto& arguments = op.schema().arguments();
  const auto values = torch::jit::last(*stack, arguments.size());
  c10::SmallVector<std::pair<at::Tensor, autograd::Overwrite>, 1> writes;
  const auto begin = [&](const c10::IValue& value) {
    if (!value.isTensor() || !value.toTensor().defined()) return;
    writes.emplace_back(value.toTensor(),
                        autograd::Overwrite(value.toTensor(), /*recording=*/false, /*by_our_op=*/false));
  };
  for (size_t i = 0; i < values.size(); ++i) {
    if (!is_written(arguments[i])) continue;
    for (const c10::IValue& each : values[i].isList() ? values[i].toListRef() : values.slice(i, 1)) begin(each);
  }
  op.redispatchBoxed(to_stock(keys), stack);
  for (auto& [target, write] : writes) write.recorded(target);
}

}  // namespace

void around_write(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  const auto needs_gradient = [](const c10::IValue& value) {
    return value.isTensor() && value.toTensor().requires_grad();
  };
  const bool recording = at::GradMode::is_enabled() && std::any_of(arguments.begin(), arguments.end(), needs_gradient);
  const at::Tensor target = arguments[0].toTensor();
  autograd::Overwrite write(target, recording, /*by_our_op=*/false);
  op.redispatchBoxed(to_stock(keys), stack);
  write.recorded(target);
}

void observe_writes() {
  [[maybe_unused]] static const bool done = [] {
    observe_shape_changes();
    route_stock_ops();
    observe_views();
    observe_unread(/*writers=*/false);
    std::vector<c10::OperatorHandle> found;
    for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
      const auto op = c10::Dispatcher::singleton().findSchema(name);
      if (op && writes(*op) && !op->hasKernelForDispatchKey(c10::DispatchKey::AutogradCPU) &&
          !op->hasKernelForDispatchKey(c10::DispatchKey::AutogradCUDA)) {
        found.push_back(*op);
      }
    }
    return register_in_front([&](torch::Library& m) {
      for (const c10::OperatorHandle& op : found) {
        m.impl(c10::toString(op.operator_name()).c_str(),
               is_in_place(op) ? torch::CppFunction::makeFromBoxedFunction<&around_write>()
                               : torch::CppFunction::makeFromBoxedFunction<&around_other_writes>());
      }
    });
  }();
}

}  // namespace safe_ops::intercept
