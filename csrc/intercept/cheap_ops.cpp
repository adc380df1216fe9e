// Puts a kernel below autograd for each operator that has a rule, on any device. An output gets its recipe before
// the operator's own node saves it, and after that node has saved the inputs.
#include "../compat/callback.h"
#include "../recompute/deferral.h"
#include "../recompute/rules.h"
#include "in_front.h"
#include "intercept.h"

namespace safe_ops::intercept {
namespace {

using at::Tensor;
using c10::Scalar;
using recompute::Growth;
using recompute::RuledOperator;
using Level = recompute::Rule::Level;

// The key at which in-place operators bump versions is free for the others. It is the better place, because the
// operators that a kernel calls for itself pass it by.
c10::DispatchKey key_for(const c10::OperatorHandle& op) {
  return op.schema().is_mutable() ? c10::DispatchKey::BackendSelect : c10::DispatchKey::ADInplaceOrView;
}

class TaggingKernel final : public c10::OperatorKernel {
 public:
  explicit TaggingKernel(const RuledOperator& ruled)
      : rule_(*ruled.rule),
        growth_(recompute::growth_of(ruled.op, rule_)),
        later_(c10::DispatchKeySet::FULL_AFTER, key_for(ruled.op)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    if (c10::InferenceMode::is_enabled() && activate_in_inference(op, *stack)) return;
    const auto stock = [&] {
      if (!compat::Callback::kAlwaysCalls) announce_writes(op, *stack);
      op.redispatchBoxed(keys & later_, stack);
    };
    const auto run = [&] { recompute::is_tagging(rule_) ? recompute::run_and_tag(rule_, op, *stack, stock) : stock(); };
    growth_ != Growth::None&& recompute::may_defer() ? recompute::defer_or_run(growth_, op, *stack, run) : run();
  }

 private:
  const recompute::Rule& rule_;
  Growth growth_;
  c10::DispatchKeySet later_;
};

void spread_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const auto run = [&] { op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack); };
  recompute::may_defer() ? recompute::defer_or_run(Growth::Spread, op, *stack, run) : run();
}

// Boxing a call shows in the time of a small operator. So the commonest signatures get a kernel that boxes it only
// if there is something to do.
template <class Result, class... Arguments>
torch::CppFunction shortcut(const RuledOperator& ruled) {
  const c10::DispatchKeySet later(c10::DispatchKeySet::FULL_AFTER, key_for(ruled.op));
  const auto boxed = c10::BoxedKernel::makeFromFunctor(std::make_unique<TaggingKernel>(ruled));
  const bool grows = recompute::growth_of(ruled.op, *ruled.rule) != Growth::None;
  return torch::CppFunction([op = ruled.op.typed<Result(Arguments...)>(), rule = ruled.rule, later, boxed, grows](
                                c10::DispatchKeySet keys, Arguments... arguments) -> Result {
    constexpr bool announces = std::is_reference_v<Result> && !compat::Callback::kAlwaysCalls;
    if (!announces && !recompute::is_tagging(*rule) && !(grows && recompute::may_defer()))
      return op.redispatch(keys & later, arguments...);
    return c10::impl::BoxedKernelWrapper<Result(Arguments...)>::call(boxed, op, keys, arguments...);
  });
}

// A letter for each argument: T for a tensor, S for a scalar, and ? for the rest. An in-place operator's first is W.
std::string signature_of(const c10::FunctionSchema& schema) {
  std::string letters;
  for (const c10::Argument& argument : schema.arguments()) {
    const c10::TypeKind kind = argument.type()->kind();
    letters += argument.alias_info()               ? 'W'
               : kind == c10::TypeKind::TensorType ? 'T'
               : kind == c10::TypeKind::NumberType ? 'S'
                                                   : '?';
  }
  return schema.returns().size() == 1 ? letters : "";
}

torch::CppFunction kernel_for(const RuledOperator& ruled) {
  const std::string signature = signature_of(ruled.op.schema());
  if (signature == "T") return shortcut<Tensor, const Tensor&>(ruled);
  if (signature == "TT") return shortcut<Tensor, const Tensor&, const Tensor&>(ruled);
  if (signature == "TTS") return shortcut<Tensor, const Tensor&, const Tensor&, const Scalar&>(ruled);
  if (signature == "TTTSS")
    return shortcut<Tensor, const Tensor&, const Tensor&, const Tensor&, const Scalar&, const Scalar&>(ruled);
  if (signature == "WT") return shortcut<Tensor&, Tensor&, const Tensor&>(ruled);
  if (signature == "WTS") return shortcut<Tensor&, Tensor&, const Tensor&, const Scalar&>(ruled);
  return torch::CppFunction::makeFromBoxedFunctor(std::make_unique<TaggingKernel>(ruled));
}

bool register_rules(Level level) {
  torch::Library &writers = below_autograd(), &others = library_at(c10::DispatchKey::ADInplaceOrView);
  for (const RuledOperator& ruled : recompute::ruled_operators()) {
    if (ruled.rule->level() != level) continue;
    torch::Library& library = key_for(ruled.op) == c10::DispatchKey::BackendSelect ? writers : others;
    library.impl(c10::toString(ruled.op.operator_name()).c_str(), kernel_for(ruled));
  }
  if (level != Level::Budget) return true;
  for (const char* name : recompute::kSpreads)
    others.impl(name, torch::CppFunction::makeFromBoxedFunction<&spread_kernel>());
  return true;
}

}  // namespace

void observe_cheap_ops(bool more, bool budget) {
  [[maybe_unused]] static const bool done = register_rules(Level::Default);
  if (!more) return;
  [[maybe_unused]] static const bool more_done = register_rules(Level::More);
  if (!budget) return;
  [[maybe_unused]] static const bool budget_done = register_rules(Level::Budget);
}

}  // namespace safe_ops::intercept
