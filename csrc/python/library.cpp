// The ops as torch.ops.safe_ops. Each is composite: it runs our kernel and records our Function where it can,
// and is made of stock operators otherwise, which is what tracing, export and subclasses see.
#include <ATen/Context.h>
#include <ATen/ops/batch_norm.h>
#include <torch/library.h>

#include "../intercept/intercept.h"
#include "../launch/names.h"
#include "../ops/ops.h"
#include "../ops/stock.h"

namespace safe_ops::ops {
namespace {

using intercept::after_our_op;

template <Act kind, class... Parameters>
Tensor activation(const Tensor& input, Parameters... parameters) {
  const Activation act{kind, parameters...};
  const Tensor result = after_our_op(activate(input, act, Write::None));
  return result.defined() ? result : stock_activation(input, act, /*in_place=*/false);
}

template <Act kind, class... Parameters>
Tensor& activation_(Tensor& input, Parameters... parameters) {
  const Activation act{kind, parameters...};
  if (!after_our_op(activate(input, act, Write::Sparing)).defined()) stock_activation(input, act, /*in_place=*/true);
  return input;
}

template <Act kind, size_t... each>
void define_activation(torch::Library& m, const char* parameters, std::index_sequence<each...>) {
  const char* name = names_of(kind).op;
  m.def(c10::str(name, "(Tensor self", parameters, ") -> Tensor").c_str(), &activation<kind, Repeat<double, each>...>);
  m.def(c10::str(name, "_(Tensor(a!) self", parameters, ") -> Tensor(a!)").c_str(),
        &activation_<kind, Repeat<double, each>...>);
}

template <Act kind>
Tensor sum(const Tensor& input, const Tensor& other, const c10::Scalar& alpha) {
  const Tensor result = after_our_op(add(input, other, alpha, {kind}, Write::None));
  return result.defined() ? result : stock_activation(input.add(other, alpha), {kind}, /*in_place=*/false);
}

template <Act kind>
Tensor& sum_(Tensor& input, const Tensor& other, const c10::Scalar& alpha) {
  if (!after_our_op(add(input, other, alpha, {kind}, Write::Sparing)).defined()) {
    stock_activation(input.add_(other, alpha), {kind}, /*in_place=*/true);
  }
  return input;
}

Tensor batch_norm_act(const Tensor& input, Optional running_mean, Optional running_var, Optional weight, Optional bias,
                      bool training, double momentum, double eps, Optional residual, std::string_view activation,
                      double a, double b) {
  const Act kind = parse_kind(activation);
  const NormArguments args{given(running_mean),
                           given(running_var),
                           given(weight),
                           given(bias),
                           training,
                           momentum,
                           eps,
                           given(residual),
                           {kind, a, names_of(kind).parameters > 1 ? b : 0}};
  Tensor result = after_our_op(batch_norm(input, args, Write::None));
  if (result.defined()) return result;
  result = at::batch_norm(input, weight, bias, running_mean, running_var, training, momentum, eps,
                          at::globalContext().userEnabledCuDNN());
  return stock_activation(args.residual.defined() ? result.add(args.residual) : result, args.act, /*in_place=*/false);
}

}  // namespace

TORCH_LIBRARY(safe_ops, m) {
#define SAFE_OPS_ROW(kind, name, count, parameters, needs) \
  define_activation<Act::kind>(m, parameters, std::make_index_sequence<count>());
  SAFE_OPS_ACTIVATIONS(SAFE_OPS_ROW)
#undef SAFE_OPS_ROW
  m.def("add_(Tensor(a!) self, Tensor other, Scalar alpha=1) -> Tensor(a!)", &sum_<Act::None>);
  m.def("add_relu(Tensor self, Tensor other, Scalar alpha=1) -> Tensor", &sum<kResidualAct>);
  m.def("add_relu_(Tensor(a!) self, Tensor other, Scalar alpha=1) -> Tensor(a!)", &sum_<kResidualAct>);
  m.def(
      "batch_norm_act(Tensor input, Tensor(a!)? running_mean, Tensor(b!)? running_var, Tensor? weight, Tensor? bias, "
      "bool training, float momentum, float eps, Tensor? residual=None, str activation='relu', float a=0, float b=0) "
      "-> Tensor",
      &batch_norm_act);
}

}  // namespace safe_ops::ops
