// The ops. Each checks its arguments before it writes anything, and returns an undefined tensor when there is
// no kernel for them. The caller then uses stock PyTorch, which also has the last word on bad input.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

#include "../backend.h"

namespace safe_ops::autograd {
struct Exchange;
}

namespace safe_ops::ops {

using at::Tensor;

enum class Write {
  None,           // the result is a new tensor
  InPlace,        // it overwrites the first argument
  Sparing,        // likewise, and spares stock ops that saved that argument: see autograd::Sparing
  SparingRouted,  // likewise, for a call that came through the dispatcher, whose Python binding holds a reference
};

Tensor activate(const Tensor& input, const Activation& act, Write write);

// act(input + alpha * other), for no activation or one with a mask. Operands that differ in dtype, shape or
// strides are added by stock's kernel.
Tensor add(const Tensor& input, const Tensor& other, const c10::Scalar& alpha, const Activation& act, Write write);

// Whether add() would use our kernel for these operands.
bool operands_match(const Tensor& input, const Tensor& other);

using Optional = const std::optional<Tensor>&;

inline Tensor given(Optional tensor) {
  return tensor.value_or(Tensor());
}

struct NormArguments {
  Tensor running_mean, running_var, weight, bias;  // each may be undefined
  bool training = false;                           // the statistics are the input's
  double momentum = 0.1, eps = 1e-5;
  Tensor residual = {};
  Activation act = {};
  std::shared_ptr<autograd::Exchange> exchange = {};  // for a training batch that is spread over processes
};

// `write` is a permission here: the input is overwritten only if backward has no need of it.
Tensor batch_norm(const Tensor& input, const NormArguments& arguments, Write write);

// The arguments are those of a training call with no running statistics.
Tensor group_norm(const Tensor& input, int64_t groups, const NormArguments& arguments);

Tensor instance_norm(const Tensor& input, const NormArguments& arguments);

// The output and the indices, with no history.
std::tuple<Tensor, Tensor> max_pool2d(const Tensor& input, c10::IntArrayRef kernel, c10::IntArrayRef stride,
                                      c10::IntArrayRef padding, c10::IntArrayRef dilation, bool ceil_mode);

// Bilinear or trilinear, with no history.
Tensor upsample(const Tensor& input, c10::IntArrayRef sizes, bool align_corners,
                c10::ArrayRef<std::optional<double>> scales);

// The targets are class indices, and `reduction` is an at::Reduction.
Tensor cross_entropy(const Tensor& input, const Tensor& target, const Tensor& weight, int64_t reduction,
                     int64_t ignored, double smoothing);

// The gradient alone, in one call and with no history. `dy` is one number, or one for each position.
Tensor cross_entropy_gradient(const Tensor& input, const Tensor& target, const Tensor& weight, int64_t ignored,
                              const Tensor& dy);

// Only for the output of `log_softmax`. The loss has stock's bits, and the gradient of both takes one pass.
Tensor nll_loss(const Tensor& input, const Tensor& target, const Tensor& weight, int64_t reduction, int64_t ignored);

}  // namespace safe_ops::ops
