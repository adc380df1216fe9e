#include "norm_derivatives.h"

#include <torch/csrc/autograd/functions/utils.h>

namespace safe_ops::autograd {
namespace {

using torch::autograd::Edge;

// Edges: g, input, weight.
class NormBackwardBackward final : public Function {
 public:
  NormBackwardBackward(NormForm form, const Tensor& g, const Tensor& input, const Tensor& constants)
      : Function(
            {torch::autograd::impl::gradient_edge(g), input.defined() ? form.input_edge : Edge(), form.weight_edge}),
        form_(std::move(form)),
        g_(Kept::shared(g)),
        input_(input.defined() ? Kept::shared(input) : Kept()),
        constants_(Kept::owned(constants)) {
    form_.input_edge = form_.weight_edge = form_.bias_edge = {};  // only a node's own edges are freed with no recursion
  }

  std::string name() const override { return "SafeNormBackwardBackward"; }

 private:
  variable_list backward(const variable_list& gradients) override {
    NormForm form = form_;
    form.input_edge = next_edge(1);
    form.weight_edge = next_edge(2);
    const NormDerivatives norm(form, input_.get(), constants_.get().contiguous());
    variable_list out = norm.second(with_history(g_.get(), 0), gradients, {wanted(0), wanted(1), wanted(2)});
    if (out[2].defined()) out[2] = out[2].view(form.weight_sizes);
    return out;
  }

  bool release() override {
    g_ = {}, input_ = {}, constants_ = {};
    return true;
  }

  NormForm form_;
  Kept g_, input_, constants_;
};

}  // namespace

NormDerivatives::NormDerivatives(const NormForm& form, const Tensor& input, const Tensor& constants)
    : form_(form), per_channel_(form.layout.sizes().size(), 1), constants_(constants) {
  per_channel_[1] = form.layout.sizes()[1];
  for (size_t d = 0; d < per_channel_.size(); ++d) {
    if (d != 1) others_.push_back(d);
  }
  // With groups, the weights and the biases are the first two rows.
  weight_ = parameter(form.shape.group ? 0 : kWeight, form.weight_edge, form.weight_sizes);
  if (!form.training) invstd_ = parameter(kInvStd, {}, {});
  if (!input.defined()) return;
  Tensor x = with_history(input, form.input_edge).to(real());
  x = x.sub(form.training ? average(x) : parameter(kMean, {}, {}));
  if (form.training) invstd_ = average(x.square()).add(form.eps).rsqrt();
  normalized_ = x.mul(invstd_);
}

Tensor NormDerivatives::parameter(int row, const Edge& edge, c10::IntArrayRef sizes) const {
  const Tensor values = constants_.narrow(0, row * form_.shape.channels, form_.shape.channels);
  return (edge.is_valid() ? with_history(values.view(sizes), edge) : values).view(per_channel_);
}

Tensor NormDerivatives::output() const {
  return normalized_.mul(weight_).add(parameter(form_.shape.group ? 1 : kShift, form_.bias_edge, form_.bias_sizes));
}

Tensor NormDerivatives::average(const Tensor& tensor) const {
  const Shape& shape = form_.shape;
  if (!shape.group) return tensor.mean(others_, true);
  c10::DimVector per_plane = per_channel_;
  per_plane[0] = shape.samples;
  const Tensor by_plane = others_.size() > 1 ? tensor.mean(c10::IntArrayRef(others_).slice(1)) : tensor;
  const Tensor by_group = by_plane.reshape({shape.groups(), shape.group}).mean(1, true);
  return by_group.expand({shape.groups(), shape.group}).reshape(per_plane);
}

Tensor NormDerivatives::centred(const Tensor& u) const {
  if (!form_.training) return u;
  const Tensor along = average(u.mul(normalized_));
  return u.sub(average(u)).addcmul(normalized_, along, -1);
}

// With C for centred(), t = g * w, and a, p and q for the gradients of dx = r * C(t), dweight and dbias:
//
//   g gets       w * r * C(a) + p * n + q
//   w gets       sum(g * r * C(a))
//   x gets       r * C(g * p) - r^2 * (n * mean(t * C(a)) + C(a) * mean(t * n) + C(t) * mean(a * n))
//
// With running statistics C changes nothing, and the term with r^2 is not there.
variable_list NormDerivatives::second(const Tensor& g, const variable_list& gradients,
                                      std::array<bool, 3> wanted) const {
  const auto real_or_none = [&](const Tensor& t) { return t.defined() ? t.to(real()) : t; };
  const auto by_channel = [&](const Tensor& t) { return t.defined() ? t.to(real()).reshape(per_channel_) : t; };
  const auto add = [](Tensor& sum, const Tensor& term) { sum = sum.defined() ? sum.add(term) : term; };
  const Tensor p = by_channel(gradients[1]), q = by_channel(gradients[2]);
  variable_list out(3);
  if (Tensor a = real_or_none(gradients[0]); a.defined()) {
    const bool moves_statistics = wanted[1] && form_.training;
    const Tensor an = moves_statistics ? average(a.mul(normalized_)) : Tensor();
    a = centred(a).mul(invstd_);
    if (wanted[2]) out[2] = g.mul(a).sum(others_);
    if (moves_statistics) {
      Tensor t = g.mul(weight_);
      const Tensor tn = average(t.mul(normalized_)), ta = average(t.mul(a)), scale = an.mul(invstd_);
      t = t.sub(average(t));
      t = t.mul(scale.mul(invstd_).neg());
      t = t.addcmul(normalized_, scale.mul(tn).sub(ta).mul(invstd_));
      out[1] = t.addcmul(a, tn.mul(invstd_), -1);
    }
    if (wanted[0]) out[0] = a.mul(weight_);
  }
  if (p.defined() && wanted[1]) add(out[1], centred(g.mul(p)).mul(invstd_));
  if (p.defined() && wanted[0]) add(out[0], normalized_.mul(p));
  if (q.defined() && wanted[0]) add(out[0], q.expand(g.sizes()));
  return out;
}

void record_second_derivatives(NormForm form, const Tensor& g, const Tensor& input, const Tensor& constants,
                               c10::ArrayRef<Tensor> gradients) {
  if (!g.requires_grad() && !(input.defined() && form.input_edge.is_valid()) && !form.weight_edge.is_valid()) return;
  const compat::NodePtr node = compat::make_node<NormBackwardBackward>(std::move(form), g, input, constants);
  for (const Tensor& gradient : gradients) torch::autograd::set_history(gradient, node);
  compat::announce(node);
}

}  // namespace safe_ops::autograd
