// What each kind of rule does round its operator.
#include <c10/util/ScopeExit.h>

#include "../saved/direct.h"
#include "../saved/reading.h"
#include "../saved/scope.h"
#include "counts.h"
#include "ledger.h"
#include "packed.h"
#include "replay.h"
#include "rules.h"
#include "workspace.h"

namespace safe_ops::recompute {
namespace {

using Arguments = std::vector<c10::IValue>;

// The policy compares ingredients pairwise. DenseNet-264 has 65, and the steps of a long sequence are left alone.
constexpr int64_t kMostIngredients = 256;

template <class Visit>
void for_each_tensor(const Arguments& arguments, const Visit& visit) {
  for (const c10::IValue& argument : arguments) {
    if (is_given(argument)) visit(argument.toTensor());
    if (!is_list_of_tensors(argument)) continue;
    for (const c10::IValue& item : argument.toListRef()) {
      if (is_given(item)) visit(item.toTensor());
    }
  }
}

bool is_worth_a_recipe(const Tensor& tensor) {
  return is_ordinary(tensor) && !tensor.is_inference() && tensor.numel() > 0 && is_worth_tagging(tensor) &&
         fills_storage(tensor);
}

// A replay runs on the device of the result. Numbers may be on the CPU.
bool is_computed_where_it_lies(const Arguments& arguments, const Tensor& result, bool in_place) {
  bool fits = true, has_local = false;
  for_each_tensor(arguments, [&](const Tensor& tensor) {
    has_local = has_local || tensor.device() == result.device();
    fits =
        fits && (tensor.device() == result.device() || tensor.dim() == 0) && (in_place || !tensor.is_alias_of(result));
  });
  return fits && has_local;
}

// Integers that meet a Python float give the default dtype, which may have changed by the time of a replay.
bool takes_default_dtype(const Rule& rule, const Arguments& arguments, const Tensor& result) {
  const auto is_integral = [](const Tensor& tensor) {
    return c10::isIntegralType(tensor.scalar_type(), /*includeBool=*/true);
  };
  bool takes = rule.kind != Rule::Cast && !is_integral(result);
  for_each_tensor(arguments, [&](const Tensor& tensor) {
    takes = takes && (is_integral(tensor) || tensor.unsafeGetTensorImpl()->is_wrapped_number());
  });
  return takes;
}

double flops_of(const c10::OperatorHandle& op, const Arguments& arguments, const Tensor& result) {
  const auto argument = [&](const char* name) -> const c10::IValue* {
    const auto index = op.schema().argumentIndexWithName(name);
    return index ? &arguments[*index] : nullptr;
  };
  // Two products, which run at about two thirds of a plain one's speed.
  if (const c10::IValue* key = argument("key"))
    return (argument("is_causal")->toBool() ? 3.0 : 6.0) * result.numel() * key->toTensor().size(-2);
  if (const c10::IValue* weight = argument("weight")) {
    // Each element on the side of the weight's first dimension meets one slice of it.
    const Tensor& side = argument("transposed")->toBool() ? arguments[0].toTensor() : result;
    return 2.0 * side.numel() * (weight->toTensor().numel() / std::max<int64_t>(weight->toTensor().size(0), 1));
  }
  const c10::IValue* right = argument("mat2") ? argument("mat2") : argument("batch2");
  return 2.0 * result.numel() * right->toTensor().size(-2);
}

// A recipe, and the ingredients that nothing else holds until it has been offered.
struct Draft {
  std::shared_ptr<Replay> recipe;
  std::vector<Tensor> held;
};

Draft replay_of(const Rule& rule, const c10::OperatorHandle& op, Arguments arguments, const Tensor& result) {
  const double flops = rule.kind == Rule::Product || rule.kind == Rule::Attention ? flops_of(op, arguments, result) : 0;
  const int64_t workspace = workspace_of(op, arguments, result);
  const bool is_curve = rule.operation == Operation::Tanh || rule.operation == Operation::Sigmoid;
  const bool is_stocks =
      is_curve && (op.schema().is_mutable() || !saved::routing() || !computes_curves_of(arguments[0].toTensor()));
  auto replay = std::make_shared<Replay>(op, std::move(arguments), result.nbytes(), rule.kind == Rule::Picks);
  if (!is_stocks) replay->operation = rule.operation;
  replay->workspace = workspace;
  replay->work = {replay->work.moved * rule.slowness, flops};
  replay->only_casts = rule.kind == Rule::Cast;
  replay->only_joins = rule.kind == Rule::Joins;
  replay->precision = Precision::current(rule.kind == Rule::Product);
  return {replay, std::move(replay->copies)};
}

// Returns the indices of the running statistics that the call updates.
c10::SmallVector<size_t, 2> updated_by(const c10::OperatorHandle& op, const Arguments& arguments) {
  const auto index = [&](const char* name) { return size_t(*op.schema().argumentIndexWithName(name)); };
  if (!arguments[index("training")].toBool()) return {};
  return {index("running_mean"), index("running_var")};
}

// Returns whether it has dealt with the output too.
bool tag_indices(const c10::OperatorHandle& op, const Arguments& arguments, const Tensor& output,
                 const Tensor& indices) {
  const Tensor& input = arguments[0].toTensor();
  if (!input.requires_grad() || !is_worth_a_recipe(indices)) return false;
  // Where a window has nothing above -inf, one of the CPU's kernels gives an index that lies outside it.
  if (const saved::DirectDispatch direct; output.is_cpu() && !(output.amin().item<double>() > -INFINITY)) return false;
  const int64_t dims = op.operator_name().name.find("3d") == std::string::npos ? 2 : 3;
  const auto list = [&](size_t index) { return arguments[index].toDimVector(); };
  const Packed packed =
      pack_window_indices(indices, windows_of(input, output, dims, list(1), list(2), list(3), list(4)));
  if (!packed.recipe) return false;
  Ledger::offer(indices, packed.recipe);
  // Stock's kernel for contiguous input on the CPU takes one cell at a time, and a dozen times as long as a copy.
  const bool picks = input.is_cpu() && input.is_contiguous() && output.is_contiguous() && indices.is_contiguous();
  if (picks && is_worth_a_recipe(output)) Ledger::offer(output, pick_by_indices(input, indices, dims));
  return picks;
}

void tag_zeros_and_ones(const Tensor& tensor, uint32_t due_bumps) {
  if (!is_worth_a_recipe(tensor) || tensor.is_complex()) return;
  const Packed packed = pack_zeros_and_ones(tensor);
  Ledger::offer(tensor, packed.recipe, due_bumps);
}

// The operator for dropout's gradient multiplies by the mask and by a scale, just as the forward kernel does.
void tag_dropout(const Rule& rule, const Arguments& arguments, const Tensor& output, const Tensor& mask) {
  static const auto scaled = c10::Dispatcher::singleton().findSchemaOrThrow("aten::native_dropout_backward", "");
  const Tensor& input = arguments[0].toTensor();
  const double kept = 1 - arguments[1].toDouble();
  if (kept <= 0 || !(arguments[2].isNone() || arguments[2].toBool())) return;
  tag_zeros_and_ones(mask, 0);
  // The CPU's two kernels round the scale differently for 16-bit tensors.
  if (!is_worth_a_recipe(output) || !(input.is_cuda() || (input.is_cpu() && input.element_size() > 2))) return;
  // CUDA's kernel rounds the probability to the type of its arithmetic before it divides.
  const double scale = 1 / (input.is_cuda() && input.scalar_type() != at::kDouble ? double(float(kept)) : kept);
  const Draft draft = replay_of(rule, scaled, {input, mask, scale}, output);
  Ledger::offer(output, draft.recipe);
}

// The version is bumped after this returns.
void write_and_tag(const Rule& rule, const c10::OperatorHandle& op, Arguments arguments,
                   c10::function_ref<void()> stock) {
  const Tensor self = arguments[0].toTensor();
  if (rule.kind == Rule::Bernoulli) {
    stock();
    return tag_zeros_and_ones(self, 1);
  }
  if (!is_worth_a_recipe(self) || Ingredient::overwritten(self).is_lost() ||
      !is_computed_where_it_lies(arguments, self, /*in_place=*/true))
    return stock();
  const Draft draft = replay_of(rule, op, std::move(arguments), self);
  stock();
  Ledger::offer(self, draft.recipe, 1);
}

}  // namespace

bool is_tagging(const Rule& rule) {
  // What a kernel does to its own temporaries is of no interest.
  if (!c10::GradMode::is_enabled() || saved::this_thread().in_ruled_operator) return false;
  const saved::Scope* scope = saved::current_scope();
  if (!scope) return false;
  const bool asked[] = {scope->recompute, scope->more, scope->budget};
  return asked[int(rule.level())] && !is_intercepted();
}

void run_and_tag(const Rule& rule, const c10::OperatorHandle& op, torch::jit::Stack& stack,
                 c10::function_ref<void()> stock) {
  saved::this_thread().in_ruled_operator = true;
  const auto leave = c10::make_scope_exit([] { saved::this_thread().in_ruled_operator = false; });
  Arguments arguments(stack.end() - op.schema().arguments().size(), stack.end());
  bool suits = true, in_graph = false;
  int64_t tensors = 0;
  std::optional<c10::Device> device;
  for_each_tensor(arguments, [&](const Tensor& tensor) {
    suits = suits && is_ordinary(tensor) && ++tensors <= kMostIngredients;
    in_graph = in_graph || tensor.requires_grad();
    if (suits && (!device || device->is_cpu())) device = tensor.device();
  });
  if (!suits) return stock();
  // A budget does not run a frozen part of the model again: backward keeps little more of that than its output.
  if (rule.level() != Rule::Level::Default && !in_graph && saved::scope_has(&saved::Scope::budget)) return stock();
  if (op.schema().is_mutable()) return write_and_tag(rule, op, std::move(arguments), stock);

  if (device) Ledger::of(*device).review();
  if (rule.kind == Rule::BatchNorm) {
    for (const size_t index : updated_by(op, arguments)) arguments[index] = {};
  }
  std::optional<Draw> draw;
  if (rule.kind == Rule::Attention && arguments[*op.schema().argumentIndexWithName("dropout_p")].toDouble() > 0) {
    if (!(draw = Draw::begin(*device))) return stock();
  }
  {
    saved::Reading reading;
    for_each_tensor(arguments, [&](const Tensor& tensor) { reading.add(tensor); });
    stock();
  }
  const auto results = torch::jit::last(stack, op.schema().returns().size());
  const Tensor& output = results[0].toTensor();
  if (rule.kind == Rule::Bernoulli) return tag_zeros_and_ones(output, 0);
  if (rule.kind == Rule::Dropout) return tag_dropout(rule, arguments, output, results[1].toTensor());
  if (rule.kind == Rule::MaxPool && tag_indices(op, arguments, output, results[1].toTensor())) return;
  if (!is_worth_a_recipe(output) || !is_computed_where_it_lies(arguments, output, /*in_place=*/false) ||
      takes_default_dtype(rule, arguments, output))
    return;
  const Draft draft = replay_of(rule, op, arguments, output);
  if (draw) draft.recipe->draw = draw->ended();
  Ledger::offer(output, draft.recipe);
}

}  // namespace safe_ops::recompute
