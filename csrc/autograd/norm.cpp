#include "norm.h"

#include <torch/csrc/autograd/graph_task.h>

#include "../launch/families.h"
#include "../launch/names.h"
#include "../recompute/ledger.h"
#include "../recompute/stages.h"
#include "gate.h"

namespace safe_ops::autograd {

namespace {

// Returns the output, and fills `mask` if it is given.
Tensor normalize_again(const Normalization& source, const Tensor& input, const Tensor& constants, const Activation& act,
                       const Tensor& mask) {
  const Layout& layout = source.layout;
  const Tensor x = layout.conform(input), y = layout.empty();
  Forward call{layout.dtype(), source.shape};
  call.stages[0] = {address(x), address(constants), act};
  call.y = y.mutable_data_ptr();
  call.mask = static_cast<uint8_t*>(mutable_address(mask));
  Launch(layout.device()).forward(call);
  return y;
}

}  // namespace

Tensor Normalization::output() const {
  return output(input.peek(), constants.get());
}

// A pass that is to be differentiated saves the output. So that gets its recipe, and the next such pass shares it.
Tensor Normalization::output(const Tensor& x, const Tensor& numbers) const {
  if (!at::GradMode::is_enabled()) return normalize_again(*this, x, numbers, {}, {});
  if (const recompute::LedgerLock lock; latest_output) {
    if (Tensor earlier = latest_output->tensor(); earlier.defined()) return earlier;
  }
  Tensor y = normalize_again(*this, x, numbers, {}, {});
  recompute::Stages stages;
  if (saved::recomputing())
    stages = recompute::Stages::normalizing(layout, shape, recompute::Ingredient::of(x, /*borrowed=*/1), numbers);
  const recompute::LedgerLock lock;
  latest_output = recompute::Ledger::offer(y, std::move(stages).finish());
  return y;
}

Tensor Normalization::mask(const Activation& act) const {
  return mask(act, input.peek(), constants.get());
}

Tensor Normalization::mask(const Activation& act, const Tensor& x, const Tensor& numbers) const {
  Tensor bits = layout.empty_mask();
  normalize_again(*this, x, numbers, act, bits);
  return bits;
}

std::string NormBackward::name() const {
  return c10::str(prefix(), state_.has_residual ? "Add" : "", names_of(state_.act.kind).node, "Backward");
}

bool NormBackward::can_be_chained_to(const Tensor& output) const {
  return !released_ && state_.act.kind == Act::None && !state_.has_residual && state_.layout.matches(output);
}

std::shared_ptr<const Normalization> NormBackward::source_of(const Tensor& output) const {
  return state_.has_input && cell && recompute::Cell::on(output) == cell ? state_.source : nullptr;
}

bool NormBackward::run_ahead(const Tensor& dy, const Activation& act, const Tensor& mask, Tensor* gated) {
  const std::lock_guard<std::mutex> lock(mutex_);
  if (released_ || !is_checked(dy, state_.shape, act.kind)) return false;
  Unpacked kept = unpack();
  kept.act = act;
  kept.mask = mask;
  variable_list gradients = with_kernels(kept, dy, gated != nullptr);
  if (gated) *gated = gradients[kResidual];
  const Tensor token = gradients[kInput].defined() ? gradients[kInput] : dy;
  ahead_[torch::autograd::get_current_graph_task_id()] = {token, shaped(std::move(gradients))};
  return true;
}

Tensor NormBackward::token() {
  const std::lock_guard<std::mutex> lock(mutex_);
  const auto found = ahead_.find(torch::autograd::get_current_graph_task_id());
  return found == ahead_.end() ? Tensor() : found->second.token;
}

variable_list NormBackward::backward(const variable_list& gradients) {
  const Tensor& dy = gradients[0];
  if (auto ahead = ahead_.extract(torch::autograd::get_current_graph_task_id())) {
    TORCH_CHECK(
        dy.is_same(ahead.mapped().token) && !compat::has_hooks(*this),
        "safe_ops: a hook was put on a norm's output after backward had begun to pass it. Register it earlier.");
    return std::move(ahead.mapped().gradients);
  }
  const bool records = at::GradMode::is_enabled();
  const bool has_kernels = has_kernel(dy) && is_checked(dy, state_.shape, records ? Act::None : state_.act.kind);
  const Unpacked kept = unpack();
  if (has_kernels && !records) return shaped(with_kernels(kept, dy, wanted(kResidual)));
  TORCH_CHECK(!state_.exchange, "safe_ops: SyncBatchNorm's backward pass cannot be differentiated, batched or traced.");
  return has_kernels ? differentiable(kept, dy) : shaped(with_operators(kept, dy));
}

NormBackward::Unpacked NormBackward::unpack() const {
  const auto dense = [](const Tensor& tensor) { return tensor.defined() ? tensor.contiguous() : tensor; };
  return {state_.source->input.get(), dense(state_.source->constants.get()),
          mask_from(state_.mask.get(), state_.layout, state_.act), state_.residual.get(), state_.act};
}

// The engine casts the parameters' gradients to their dtype.
variable_list NormBackward::shaped(variable_list gradients) const {
  for (const auto& [edge, sizes] : {std::pair(kWeightEdge, &state_.weight_sizes), {kBiasEdge, &state_.bias_sizes}}) {
    if (gradients[edge].defined() && sizes->size() != 1) gradients[edge] = gradients[edge].view(*sizes);
  }
  gradients.resize(num_outputs());
  return gradients;
}

variable_list NormBackward::with_kernels(const Unpacked& kept, const Tensor& dy, bool wants_gated) const {
  const Layout& layout = state_.layout;
  const int64_t channels = layout.sizes()[1];
  const bool activated = kept.act.kind != Act::None, is_empty = layout.numel() == 0;
  const Tensor x = layout.conform(kept.input), residual = layout.conform(kept.residual), g = layout.conform(dy);

  variable_list out(4);
  if (wanted(kInput)) out[kInput] = layout.empty();
  if (wants_gated) out[kResidual] = activated ? layout.empty() : dy;
  for (const auto edge : {kWeightEdge, kBiasEdge}) {
    if (wanted(edge)) out[edge] = empty_vector(channels, real_type(dy), layout.device());
    if (wanted(edge) && is_empty) out[edge].zero_();
  }
  const bool exchanges = state_.exchange && wanted(kInput);
  const Tensor sums = exchanges ? empty_vector(2 * channels + 1, at::kDouble, layout.device()) : Tensor();
  if (is_empty) {  // only under SyncBatchNorm, where the other processes are waiting for this one's share
    if (exchanges) state_.exchange->sums(sums.zero_());
    return out;
  }

  Backward call{layout.dtype(), state_.shape};
  call.dy = address(g);
  call.stage = {address(x), address(kept.constants), kept.act};
  call.mask = static_cast<const uint8_t*>(address(kept.mask));
  call.residual = address(residual);
  call.training = state_.training;
  call.dresidual = activated ? mutable_address(out[kResidual]) : nullptr;
  call.dweight = mutable_address(out[kWeightEdge]);
  call.dbias = mutable_address(out[kBiasEdge]);
  Launch launch(layout.device());
  Tensor totals;
  if (exchanges) {
    call.sums = sums.mutable_data_ptr<double>();
    launch.backward(call);
    totals = state_.exchange->sums(sums);
    call.totals = totals.const_data_ptr<double>();
    call.dresidual = call.dweight = call.dbias = call.sums = nullptr;
  }
  call.dx = mutable_address(out[kInput]);
  if (call.dx || call.dresidual || call.dweight || call.dbias) launch.backward(call);
  return out;
}

NormForm NormBackward::form() const {
  return {state_.layout,     state_.shape,      state_.training,        state_.eps,          state_.weight_sizes,
          state_.bias_sizes, next_edge(kInput), next_edge(kWeightEdge), next_edge(kBiasEdge)};
}

Tensor NormBackward::mask_of(const Unpacked& kept) const {
  return kept.mask.defined() ? kept.mask : state_.source->mask(state_.act, kept.input, kept.constants);
}

// The activation goes first, by itself, so that each of the two keeps what stock's node for it would.
variable_list NormBackward::differentiable(const Unpacked& kept, const Tensor& dy) {
  Tensor evidence;
  if (has_mask(state_.act.kind)) {
    evidence = mask_of(kept);
  } else if (state_.act.kind != Act::None) {
    State bare{state_.name, state_.layout, state_.shape, {}, state_.training, state_.eps, false, /*has_input=*/true};
    bare.weight_sizes = state_.weight_sizes;
    bare.bias_sizes = state_.bias_sizes;
    bare.source = std::make_shared<const Normalization>(
        Normalization{state_.layout, state_.shape, Kept::shared(kept.input), Kept::owned(kept.constants)});
    evidence = state_.source->output(kept.input, kept.constants);
    edge_list edges(next_edges().begin(), next_edges().begin() + kResidual);
    connect(compat::make_node<NormBackward>(std::move(edges), std::move(bare)), evidence, /*overwritten=*/false);
    if (state_.has_residual) evidence = evidence.add(with_history(kept.residual, kResidual));
  }
  const Tensor g = gate(*this, state_.act, state_.layout, evidence, dy);
  variable_list out;
  {
    const at::NoGradGuard unrecorded;
    out = with_kernels({kept.input, kept.constants}, g, /*wants_gated=*/false);
    // The node's outputs must have the parameters' shapes.
    out = shaped(std::move(out));
    for (const auto edge : {kWeightEdge, kBiasEdge})
      out[edge] = out[edge].defined() ? saved::alias_of(out[edge]) : Tensor();
  }
  record_second_derivatives(form(), g, kept.input, kept.constants, c10::ArrayRef(out).slice(0, kResidual));
  if (wanted(kResidual)) out[kResidual] = g;
  return out;
}

variable_list NormBackward::with_operators(const Unpacked& kept, const Tensor& dy) {
  const NormForm own_form = form();
  const NormDerivatives norm(own_form, kept.input, kept.constants);
  Tensor evidence;
  if (has_mask(state_.act.kind)) {
    evidence = mask_of(kept);
  } else if (state_.act.kind != Act::None) {
    evidence = state_.has_residual ? norm.output().add(with_history(kept.residual, kResidual)) : norm.output();
  }
  const Tensor g = gate(*this, state_.act, state_.layout, evidence, dy.to(norm.real()));
  return {wanted(kInput) ? norm.dx(g) : Tensor(), wanted(kWeightEdge) ? norm.dweight(g) : Tensor(),
          wanted(kBiasEdge) ? norm.dbias(g) : Tensor(), wanted(kResidual) ? g : Tensor()};
}

bool NormBackward::release() {
  cell.reset();
  state_.source.reset();
  state_.mask = {};
  state_.residual = {};
  return true;
}

}  // namespace safe_ops::autograd
