// A norm's derivatives in PyTorch's own operators, which can be differentiated again, batched and traced.
#pragma once

#include "function.h"

namespace safe_ops::autograd {

// All that the derivatives need besides tensors. The edges are those of the norm's node.
struct NormForm {
  Layout layout;
  Shape shape;
  bool training;
  double eps;
  c10::DimVector weight_sizes, bias_sizes;
  torch::autograd::Edge input_edge, weight_edge, bias_edge;
};

// With n = (x - mean) * r and y = n * w + b. The statistics are computed again, so that they have a history.
class NormDerivatives {
 public:
  // `input` is undefined if backward has no need of it.
  NormDerivatives(const NormForm& form, const Tensor& input, const Tensor& constants);

  c10::ScalarType real() const { return weight_.scalar_type(); }
  Tensor output() const;

  // The gradients of the input, the weight and the bias, from that of y.
  Tensor dx(const Tensor& g) const { return centred(g.mul(weight_)).mul(invstd_); }
  Tensor dweight(const Tensor& g) const { return g.mul(normalized_).sum(others_); }
  Tensor dbias(const Tensor& g) const { return g.sum(others_); }

  // The gradients of g, the input and the weight, from those of the three above, of which any may be undefined.
  variable_list second(const Tensor& g, const variable_list& gradients, std::array<bool, 3> wanted) const;

 private:
  Tensor average(const Tensor& tensor) const;  // over the elements that share their statistics
  Tensor centred(const Tensor& u) const;  // what is left of a gradient of n once the statistics have had their part
  Tensor parameter(int row, const torch::autograd::Edge& edge, c10::IntArrayRef sizes) const;

  const NormForm& form_;
  c10::DimVector per_channel_, others_;
  Tensor constants_, weight_, invstd_, normalized_;
};

// Makes the gradients that our kernel has computed from `g` differentiable. Like stock's node, that keeps g and the
// input.
void record_second_derivatives(NormForm form, const Tensor& g, const Tensor& input, const Tensor& constants,
                               c10::ArrayRef<Tensor> gradients);

}  // namespace safe_ops::autograd
