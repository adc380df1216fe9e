#include "norm.h"

#include "../autograd/activation.h"
#include "../launch/families.h"
#include "output.h"

namespace safe_ops::ops {
namespace {

using autograd::Kept;
using autograd::Normalization;
using autograd::NormBackward;
using recompute::Stages;

// Per-channel state as the kernels read it: contiguous, and in the type of the arithmetic.
Tensor as_real(const Tensor& state, c10::ScalarType real) {
  if (!state.defined() || (state.scalar_type() == real && state.is_contiguous())) return state;
  const at::AutoDispatchBelowADInplaceOrView unrecorded;
  return empty_vector(state.sizes(), real, state.device()).copy_(state);
}

// Runs the kernels, updates the running statistics, and returns the constants.
Tensor run_norm(const Layout& layout, const Shape& shape, const Tensor& x, const Tensor& residual, const Tensor& y,
                const Tensor& mask, const NormArguments& args) {
  const auto real = real_type(x);
  const int64_t channels = x.size(1);
  const Tensor weight = as_real(args.weight, real), bias = as_real(args.bias, real);
  const Tensor mean = as_real(args.running_mean, real), variance = as_real(args.running_var, real);
  const Tensor constants = empty_vector(constant_count(shape), real, x.device());
  const auto running = [&](const Tensor& t) {
    return args.training ? mutable_address(t) : const_cast<void*>(address(t));
  };
  Norm norm{address(weight), address(bias), running(mean), running(variance), args.training, args.momentum, args.eps};
  norm.constants = constants.mutable_data_ptr();

  // A process with no share of the batch still needs the statistics, so it normalises one row of zeros.
  const bool is_empty = x.numel() == 0;
  const Tensor row = is_empty ? empty_vector(channels, x.scalar_type(), x.device()).zero_() : Tensor();
  Forward call{layout.dtype(), is_empty ? Shape{1, channels, 1} : shape};
  saved::announce_write(y);
  call.y = mutable_address(is_empty ? row : y);
  call.stages[0] = {address(is_empty ? row : x), norm.constants, args.act};
  call.residual = is_empty ? nullptr : address(residual);
  call.mask = is_empty ? nullptr : static_cast<uint8_t*>(mutable_address(mask));

  Launch launch(x.device());
  Tensor moments;
  if (args.exchange) {
    moments = empty_vector(2 * channels + 1, at::kDouble, x.device()).zero_();
    if (!is_empty) launch.moments(call.dtype, call.shape, address(x), moments.mutable_data_ptr<double>());
    moments = args.exchange->moments(moments);
    norm.moments = moments.const_data_ptr<double>();
  }
  launch.normalize(call, norm);

  // As in stock, the update bumps no version: a stock BatchNorm that saved these buffers would fail if it did.
  const at::AutoDispatchBelowADInplaceOrView unrecorded;
  if (args.training && !mean.is_same(args.running_mean)) args.running_mean.copy_(mean);
  if (args.training && !variance.is_same(args.running_var)) args.running_var.copy_(variance);
  return constants;
}

}  // namespace

bool operands_fit(const Tensor& input, const NormArguments& args) {
  const int64_t channels = input.size(1);
  const bool tracked = args.running_mean.defined();
  if (tracked != args.running_var.defined() || !(tracked || args.training)) return false;
  if (autograd::records(args.running_mean, args.running_var)) return false;

  for (const Tensor* state : {&args.running_mean, &args.running_var, &args.weight, &args.bias}) {
    if (!state->defined()) continue;
    if (!has_kernel(*state) || state->device() != input.device() || state->numel() != channels) return false;
    if (state->scalar_type() != input.scalar_type() && state->scalar_type() != real_type(input)) return false;
  }
  // Only on a GPU does stock let the parameters and the statistics differ in dtype, as FSDP's mixed precision has them.
  const auto agree = [](const Tensor& a, const Tensor& b) {
    return !a.defined() || !b.defined() || a.dtype() == b.dtype();
  };
  if (!agree(args.weight, args.bias) || !agree(args.running_mean, args.running_var)) return false;
  if (!input.is_cuda() && !(agree(args.weight, args.running_mean) && agree(args.bias, args.running_mean))) return false;

  const Tensor& residual = args.residual;
  return !residual.defined() || (has_kernel(residual) && residual.sizes() == input.sizes() &&
                                 residual.dtype() == input.dtype() && residual.device() == input.device());
}

Normalized normalize(const char* name, const Tensor& input, const Layout& layout, const Shape& shape,
                     const NormArguments& args, Write write) {
  if (!is_checked(input, shape, args.act.kind)) return {};
  if (args.residual.defined() && !is_checked(args.residual, shape, args.act.kind)) return {};
  const bool recording = autograd::records(input, args.weight, args.bias, args.residual);
  const bool has_residual = args.residual.defined();
  const bool smooth = is_smooth(args.act.kind);
  const bool keeps_input =
      recording && (smooth || autograd::records(args.weight) || (args.training && input.requires_grad()));
  if (keeps_input || !layout.matches(input) || (has_residual && args.residual.is_alias_of(input))) write = Write::None;

  Output output(input, write, recording);
  auto edges = recording ? torch::autograd::collect_next_edges(input, args.weight, args.bias, args.residual)
                         : autograd::edge_list();
  if (recording && !has_residual) edges.pop_back();
  const Tensor x = layout.conform(input);
  const Tensor y = output.buffer_for(x, layout);
  const bool masks = recording && has_mask(args.act.kind) && (has_residual || !keeps_input);
  const Tensor mask = masks ? layout.empty_mask() : Tensor();
  const bool has_recipe = recording && saved::recomputing() && input.numel() > 0;
  std::optional<recompute::Ingredient> ingredient;
  if (has_recipe && output.in_place()) ingredient = output.input_as_ingredient();
  const Tensor constants = run_norm(layout, shape, x, layout.conform(args.residual), y, mask, args);
  const Tensor result = output.commit(y);
  if (!recording) return {result, constants};

  NormBackward::State state;
  state.name = name;
  state.layout = layout;
  state.shape = shape;
  state.act = args.act;
  state.training = args.training;
  state.eps = args.eps;
  state.has_residual = has_residual;
  state.has_input = keeps_input;
  state.exchange = args.exchange;
  if (args.weight.defined()) state.weight_sizes = args.weight.sizes();
  if (args.bias.defined()) state.bias_sizes = args.bias.sizes();
  Kept kept_input = keeps_input ? Kept::shared(input) : Kept();
  if (has_residual && smooth) state.residual = Kept::shared(args.residual);
  const auto source = std::make_shared<const Normalization>(
      Normalization{layout, shape, std::move(kept_input), Kept::owned(constants)});
  state.source = source;

  Stages stages;
  if (has_recipe) {
    if (!ingredient) ingredient = output.input_as_ingredient();
    stages = Stages::normalizing(layout, shape, std::move(*ingredient), constants);
    if (has_residual) stages = std::move(stages).plus(stages_of(layout, args.residual));
    stages = std::move(stages).then(args.act);
  }
  const bool activated = args.act.kind != Act::None;

  // A converted model's fused pair of layers must leave the two nodes that stock would.
  const bool as_two_nodes = activated && !has_residual && !output.in_place() && input.numel() > 0 &&
                            saved::scope_has(&saved::Scope::converted) && !saved::under_other_hooks();
  Kept kept_mask = Kept::owned(mask);
  const auto droppable = autograd::mask_that_may_go(kept_mask, layout, args.act);
  if (as_two_nodes) {
    state.act = {};
  } else {
    state.mask = std::move(kept_mask);
  }
  const auto norm = compat::make_node<NormBackward>(std::move(edges), std::move(state));
  if (!output.in_place()) norm->claim(input);
  if (!as_two_nodes) {
    const auto cell = output.record(norm, result, std::move(stages), droppable);
    // There is a cell even without a recipe: it tells an activation that follows that the values are unchanged.
    if (!activated) norm->cell = cell ? cell : recompute::Cell::written(result, nullptr);
    if (stock_saves_output(args.act.kind, /*in_place=*/true)) norm->claim(result);
    return {result, constants};
  }
  autograd::edge_list to_norm{torch::autograd::Edge(norm, norm->add_input_metadata(result))};
  compat::announce(norm);
  const auto node =
      compat::make_node<autograd::ActivationBackward>(std::move(to_norm), args.act, layout, std::move(kept_mask),
                                                      autograd::Chain{norm.get(), false, masks ? nullptr : source});
  output.record(node, result, std::move(stages), droppable);
  node->mask_stands_for_input = !stock_saves_output(args.act.kind, /*in_place=*/true);
  if (!node->mask_stands_for_input) node->claim(result);
  return {result, constants};
}

}  // namespace safe_ops::ops
