// The activations and the residual add.
#include <ATen/MemoryOverlap.h>

#include "../autograd/activation.h"
#include "../launch/families.h"
#include "../launch/names.h"
#include "output.h"
#include "stock.h"

namespace safe_ops::ops {
namespace {

using autograd::Chain;
using autograd::Kept;
using recompute::Stages;

Tensor run(const Output& output, const Layout& layout, const Tensor& input, const Tensor& other, double alpha,
           const Activation& act, const Tensor& mask) {
  const Tensor x = layout.conform(input);
  const Tensor y = output.buffer_for(x, layout);
  Forward call{layout.dtype(), layout.flat()};
  saved::announce_write(y);
  call.y = y.mutable_data_ptr();  // first: it can move a copy-on-write tensor
  call.stages[0] = {address(x), nullptr, act};
  call.residual = address(other);
  call.alpha = alpha;
  call.mask = static_cast<uint8_t*>(mutable_address(mask));
  Launch(layout.device()).forward(call);
  return output.commit(y);
}

// Extending a recipe costs little, so that is done at any size.
bool is_worth_a_recipe(const Tensor& input) {
  return recompute::is_worth_tagging(input) || recompute::Stages::are_on(input);
}

// Broadcasting, type promotion and the checks that go with them are stock's.
Tensor add_with_stock(const Tensor& input, const Tensor& other, const c10::Scalar& alpha, const Activation& act,
                      Write write) {
  Output output(input, write, autograd::records(input, other));
  const Tensor sum = output.in_place() ? input.add_(other, alpha) : input.add(other, alpha);
  output.recorded();
  if (act.kind == Act::None || activate(sum, act, Write::InPlace).defined()) return sum;
  return stock_activation(sum, act, /*in_place=*/true);
}

}  // namespace

Tensor activate(const Tensor& input, const Activation& act, Write write) {
  TORCH_INTERNAL_ASSERT(act.kind != Act::None);
  if (!has_kernel(input) || input.numel() == 0 || !has_formulas(act) || !is_checked(input, act.kind)) return {};
  RECORD_FUNCTION(names_of(act.kind).profiled[write != Write::None], c10::ArrayRef<const c10::IValue>());
  const bool recording = autograd::records(input);
  Output output(input, write, recording);
  const bool in_place = output.in_place();
  const Layout layout = in_place || stock_copies_strides(act.kind) ? Layout::like(input) : Layout::for_pointwise(input);
  if (!recording) return run(output, layout, input, {}, 1, act, {});

  const bool masks = has_mask(act.kind);
  Chain chain = Chain::below(input);
  if (!masks && !chain.input) chain = {};
  auto edges = torch::autograd::collect_next_edges(input);
  const Tensor mask = masks && !chain.input ? layout.empty_mask() : Tensor();
  const bool keeps_output = in_place && !chain.input && can_keep_output(act);
  Kept kept = masks || chain.input || keeps_output ? Kept() : Kept::shared(input);
  Stages stages;
  if (saved::recomputing() && (!masks || is_worth_a_recipe(input)))
    stages = Stages::reading(layout, input, output.input_as_ingredient());
  const Tensor result = run(output, layout, input, {}, 1, act, mask);
  if (masks) kept = Kept::owned(mask);
  const auto droppable = masks ? autograd::mask_that_may_go(kept, layout, act) : nullptr;
  const auto node =
      compat::make_node<autograd::ActivationBackward>(std::move(edges), act, layout, std::move(kept), std::move(chain));
  output.record(node, result, std::move(stages).then(act), droppable);
  if (keeps_output) node->keep_output(result);
  node->mask_stands_for_input = !stock_saves_output(act.kind, in_place);
  if (!node->mask_stands_for_input) {
    node->claim(result);
  } else if (!in_place) {
    node->claim(input);
  }
  return result;
}

Tensor add(const Tensor& input, const Tensor& other, const c10::Scalar& alpha, const Activation& act, Write write) {
  if (!has_kernel(input) || !is_ordinary(other) || other._fw_grad(0).defined() || input.numel() == 0) return {};
  RECORD_FUNCTION(names_of(act.kind).profiled_add[write != Write::None], c10::ArrayRef<const c10::IValue>());
  const bool aliased = input.is_alias_of(other);
  if (!operands_match(input, other) || !(alpha.isFloatingPoint() || alpha.isIntegral(/*includeBool=*/false))) {
    return add_with_stock(input, other, alpha, act, write);
  }
  if (!is_checked(input, act.kind) || !is_checked(other, act.kind)) return {};
  const bool recording = autograd::records(input, other);
  Output output(input, write, recording);
  const Layout layout = output.in_place() ? Layout::like(input) : Layout::for_pointwise(input, other);
  if (output.in_place() && aliased) at::assert_no_partial_overlap(input, other);
  const double scale = alpha.toDouble();
  if (!recording) return run(output, layout, input, other, scale, act, {});

  Stages stages;
  if (saved::recomputing() && scale == 1 && is_worth_a_recipe(input))
    stages = Stages::reading(layout, input, output.input_as_ingredient());
  if (stages) stages = std::move(stages).plus(stages_of(layout, other)).then(act);
  Chain chain = output.in_place() && scale == 1 && !aliased ? Chain::below(input) : Chain();
  chain = chain.through_add ? Chain() : Chain{chain.norm};
  auto edges = torch::autograd::collect_next_edges(input, other);
  const Tensor mask = has_mask(act.kind) ? layout.empty_mask() : Tensor();
  const Tensor result = run(output, layout, input, other, scale, act, mask);
  Kept kept = Kept::owned(mask);
  const auto droppable = autograd::mask_that_may_go(kept, layout, act);
  const auto node =
      compat::make_node<autograd::AddBackward>(std::move(edges), act, layout, std::move(kept), scale, std::move(chain));
  output.record(node, result, std::move(stages), droppable);
  if (stock_saves_output(act.kind, /*in_place=*/true)) node->claim(result);
  return result;
}

bool operands_match(const Tensor& input, const Tensor& other) {
  return is_ordinary(input) && is_ordinary(other) && input.is_non_overlapping_and_dense() &&
         Layout::like(input).matches(other);
}

}  // namespace safe_ops::ops
