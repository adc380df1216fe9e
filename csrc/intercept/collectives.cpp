// Collectives work on a stream or a thread of their own, and take their pointers only after that has been told to go.
// A copy made at that point would race with the write, so the barrier is set off before they begin.
#include "../launch/devices.h"
#include "../saved/reading.h"
#include "../saved/watch.h"
#include "in_front.h"

namespace safe_ops::intercept {
namespace {

template <class Visit>
void for_each_tensor(const c10::IValue& value, const Visit& visit) {
  if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) for_each_tensor(item, visit);
  } else if (value.isTensor() && value.toTensor().defined() && is_ordinary(value.toTensor())) {
    visit(value.toTensor());
  }
}

// Their schemas mark no argument as written, so it goes by the names. One tensor may be both input and output.
void before_collective(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const auto& arguments = op.schema().arguments();
  const auto values = torch::jit::last(*stack, arguments.size());
  const bool sends = op.operator_name().name == "c10d::send";
  for (size_t i = 0; i < values.size(); ++i) {
    if (!sends && arguments[i].name().rfind("input", 0) != 0) for_each_tensor(values[i], &saved::expect_write);
  }
  saved::Reading reading;
  for (const c10::IValue& value : values) for_each_tensor(value, [&](const Tensor& tensor) { reading.add(tensor); });
  op.redispatchBoxed(to_backend(keys), stack);
}

}  // namespace

void observe_collectives() {
  torch::Library& library = library_at(c10::DispatchKey::BackendSelect, "c10d");
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    if (name.getNamespace() != "c10d") continue;
    library.impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&before_collective>());
  }
}

}  // namespace safe_ops::intercept
