#include "norm.h"

#include <torch/csrc/autograd/graph_task.h>

#include "../launch/families.h"
#include "../launch/names.h"
#include "derivatives.h"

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
  return normalize_again(*this, input.peek(), constants.get(), {}, {});
}

Tensor Normalization::mask(const Activation& act) const {
  Tensor bits = layout.empty_mask();
  normalize_again(*this, input.peek(), constants.get(), act, bits);
  return bits;
}

std::string NormBackward::name() const {
  return c10::str(prefix(), state_.has_residual ? "Add" : "", names_of(state_.act.kind).node, "Backward");
}

bool NormBackward::can_be_chained_to(const Tensor& output) const {
  return !released_ && state_.act.kind == Act::None && !state_.has_residual && state_.layout.matches(output);
}

std::shared_ptr<const Normalization> NormBackward::source_of(const Tensor& output) const {
  return state_.has_input && tag && recompute::Tag::on(output) == tag ? state_.source : nullptr;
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

variable_list NormBackward::backward(const Tensor& dy, bool native) {
  if (auto ahead = ahead_.extract(torch::autograd::get_current_graph_task_id())) {
    TORCH_CHECK(
        dy.is_same(ahead.mapped().token) && tensor_pre_hooks().empty() && pre_hooks().empty() && post_hooks().empty(),
        "safe_ops: a hook was put on a norm's output after backward had begun to pass it. Register it earlier.");
    return std::move(ahead.mapped().gradients);
  }
  native = native && is_checked(dy, state_.shape, state_.act.kind);
  const Unpacked kept = unpack();
  return shaped(native ? with_kernels(kept, dy, wanted(kResidual)) : with_operators(kept, dy));
}

NormBackward::Unpacked NormBackward::unpack() const {
  const auto dense = [](const Tensor& tensor) { return tensor.defined() ? tensor.contiguous() : tensor; };
  return {state_.source->input.get(), dense(state_.source->constants.get()), dense(state_.mask.get()),
          state_.residual.get(), state_.act};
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

variable_list NormBackward::with_operators(const Unpacked& kept, const Tensor& dy) {
  TORCH_CHECK(!state_.exchange, "safe_ops: SyncBatchNorm's backward pass cannot be differentiated, batched or traced.");
  const auto real = kept.constants.scalar_type();
  const int64_t rank = dy.dim();
  c10::DimVector per_channel(rank, 1), others;
  per_channel[1] = state_.layout.sizes()[1];
  for (int64_t d = 0; d < rank; ++d) {
    if (d != 1) others.push_back(d);
  }
  // With groups, the weights and the biases are the first two rows.
  const Shape& shape = state_.shape;
  const auto constant = [&](int row) { return kept.constants.narrow(0, row * shape.channels, shape.channels); };
  const auto parameter = [&](int row, Edges edge, c10::IntArrayRef sizes) {
    return (next_edge(edge).is_valid() ? with_history(constant(row).view(sizes), edge) : constant(row))
        .view(per_channel);
  };
  // Over the elements that share their statistics.
  const auto average = [&](const Tensor& tensor) {
    if (!shape.group) return tensor.mean(others, true);
    c10::DimVector per_plane = per_channel;
    per_plane[0] = shape.samples;
    const Tensor by_group = tensor.reshape({shape.groups(), shape.group * shape.per_channel()}).mean(1, true);
    return by_group.expand({shape.groups(), shape.group}).reshape(per_plane);
  };

  const Tensor weight = parameter(shape.group ? 0 : kWeight, kWeightEdge, state_.weight_sizes);
  Tensor invstd = state_.training ? Tensor() : constant(kInvStd).view(per_channel), normalized;
  if (state_.has_input) {
    const Tensor x = with_history(kept.input, kInput).to(real);
    const Tensor centred = x.sub(state_.training ? average(x) : constant(kMean).view(per_channel));
    if (state_.training) invstd = average(centred.square()).add(state_.eps).rsqrt();
    normalized = centred.mul(invstd);
  }

  Tensor mask = kept.mask, activation_input;
  if (has_mask(state_.act.kind)) {
    if (!mask.defined()) {
      mask = state_.layout.empty_mask();
      normalize_again(*state_.source, kept.input, kept.constants, state_.act, mask);
    }
  } else if (state_.act.kind != Act::None) {
    activation_input = normalized.mul(weight).add(parameter(shape.group ? 1 : kShift, kBiasEdge, state_.bias_sizes));
    if (state_.has_residual) activation_input = activation_input.add(with_history(kept.residual, kResidual));
  }
  const Tensor g = differentiable_gate(*this, state_.act, state_.layout, mask, activation_input, dy.to(real));

  variable_list out(4);
  if (wanted(kInput)) {
    Tensor through = g.mul(weight);
    if (state_.training) through = through.sub(average(through)).sub(normalized.mul(average(through.mul(normalized))));
    out[kInput] = through.mul(invstd);
  }
  if (wanted(kWeightEdge)) out[kWeightEdge] = g.mul(normalized).sum(others);
  if (wanted(kBiasEdge)) out[kBiasEdge] = g.sum(others);
  if (wanted(kResidual)) out[kResidual] = g;
  return out;
}

bool NormBackward::release() {
  tag.reset();
  state_.source.reset();
  state_.mask = {};
  state_.residual = {};
  return true;
}

}  // namespace safe_ops::autograd
