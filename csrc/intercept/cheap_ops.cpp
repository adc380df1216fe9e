// Puts one kernel below autograd for each operator that has a rule, on any device. An output is therefore tagged before
// the operator's own node saves it, and after that node has saved the inputs.
#include "../recompute/rules.h"
#include "in_front.h"
#include "intercept.h"

namespace safe_ops::intercept {
namespace {

using recompute::Rule;

class TaggingKernel final : public c10::OperatorKernel {
 public:
  TaggingKernel(const Rule& rule, c10::DispatchKey key) : rule_(rule), later_(c10::DispatchKeySet::FULL_AFTER, key) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    const auto stock = [&] { op.redispatchBoxed(keys & later_, stack); };
    recompute::is_tagging(rule_) ? recompute::run_and_tag(rule_, op, *stack, stock) : stock();
  }

 private:
  const Rule& rule_;
  c10::DispatchKeySet later_;
};

// The key at which in-place operators bump versions is free for the others. It is the better place, because the
// operators that a kernel calls for itself pass it by.
bool register_rules(bool products) {
  torch::Library &writers = below_autograd(), &others = library_at(c10::DispatchKey::ADInplaceOrView);
  for (const auto& [op, rule] : recompute::ruled_operators()) {
    if ((rule->kind == Rule::Product) != products) continue;
    const bool writes = op.schema().is_mutable();
    auto kernel = std::make_unique<TaggingKernel>(
        *rule, writes ? c10::DispatchKey::BackendSelect : c10::DispatchKey::ADInplaceOrView);
    (writes ? writers : others)
        .impl(c10::toString(op.operator_name()).c_str(), torch::CppFunction::makeFromBoxedFunctor(std::move(kernel)));
  }
  return true;
}

}  // namespace

void observe_cheap_ops(bool products) {
  [[maybe_unused]] static const bool done = register_rules(/*products=*/false);
  if (!products) return;
  [[maybe_unused]] static const bool products_done = register_rules(/*products=*/true);
}

}  // namespace safe_ops::intercept
