#include "arithmetic.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/_prelu_kernel_backward.h>
#include <ATen/ops/sigmoid_backward.h>
#include <ATen/ops/tanh_backward.h>
#include <torch/csrc/autograd/graph_task.h>

namespace safe_ops::autograd {
namespace {

// For tensors, these are stock's operators.
Symbol tanh_backward(Symbol dy, Symbol y) {
  return dy * (1 - y * y);
}

Symbol sigmoid_backward(Symbol dy, Symbol y) {
  return dy * (1 - y) * y;
}

}  // namespace

ArithmeticBackward::ArithmeticBackward(Operation operation, const Tensor& self, const Tensor& other, double number)
    : Pointwise(other.defined() ? torch::autograd::collect_next_edges(self, other)
                                : torch::autograd::collect_next_edges(self)),
      operation_(operation),
      has_number_(!other.defined() || other.unsafeGetTensorImpl()->is_wrapped_number()),
      number_(number) {
  const bool is_product = operation == Operation::Multiply, is_quotient = operation == Operation::Divide;
  const bool keeps_all = operation == Operation::Prelu || operation == Operation::Power;
  if (!has_number_ && (keeps_all || is_quotient || (is_product && should_compute_output(0)))) keep(1, other);
  if (keeps_all || ((is_product || is_quotient) && !has_number_ && should_compute_output(1))) keep(0, self);
}

void ArithmeticBackward::keep(size_t index, const Tensor& tensor) {
  claim(tensor);
  kept_[index] = recompute::Ref::save(tensor, recorded_in_.recompute, /*exact=*/false);
}

bool ArithmeticBackward::keeps_result() const {
  return operation_ == Operation::Tanh || operation_ == Operation::Sigmoid || operation_ == Operation::Sqrt ||
         operation_ == Operation::Rsqrt;
}

void ArithmeticBackward::record(const compat::NodePtr& node, const Tensor& result) {
  auto& self = static_cast<ArithmeticBackward&>(*node);
  connect(node, result, /*overwritten=*/false);
  if (self.keeps_result()) self.keep(0, result);
}

std::string ArithmeticBackward::name() const {
  constexpr const char* names[] = {"",     "ToCopy",  "Neg", "Add",  "Sub",   "Rsub",  "Mul", "Div", "Pow",
                                   "Tanh", "Sigmoid", "",    "Sqrt", "Rsqrt", "Prelu", "Sum", "Mean"};
  static_assert(std::size(names) == size_t(Operation::Mean) + 1);
  return c10::str("Safe", names[size_t(operation_)], "Backward");
}

bool ArithmeticBackward::reads_parameter() const {
  return std::any_of(kept_, kept_ + 2, [](const auto& ref) { return ref && ref->parameter(); });
}

bool ArithmeticBackward::passes_on(size_t edge) const {
  return operation_ == Operation::Add || operation_ == Operation::Copy ||
         (operation_ == Operation::Subtract && edge == 0);
}

// The engine casts a gradient to its tensor's dtype.
template <class Value, class Read>
Value ArithmeticBackward::slope(size_t edge, const Value& dy, const Read& kept) const {
  if (passes_on(edge)) return dy;
  switch (operation_) {
    case Operation::Multiply:
      return has_number_ ? dy * number_ : dy * kept(1 - edge);
    case Operation::Divide:
      if (has_number_) return dy / number_;
      return edge == 0 ? dy / kept(1) : -dy * (kept(0) / kept(1) / kept(1));
    case Operation::Power:
      return dy * ((number_ == 2 ? kept(0) : kept(0) * kept(0)) * number_);
    case Operation::Tanh:
      return tanh_backward(dy, kept(0));
    case Operation::Sigmoid:
      return sigmoid_backward(dy, kept(0));
    case Operation::Sqrt:
      return dy / (kept(0) * 2);
    case Operation::Rsqrt:
      return dy * -0.5 * (kept(0) * kept(0) * kept(0));
    case Operation::Sum:
      return dy;
    case Operation::Mean:
      return dy / number_;
    default:
      return -dy;
  }
}

Symbol ArithmeticBackward::derivative(size_t edge, Symbol dy, Saved saved) const {
  const auto kept = [&](size_t index) { return saved(kept_[index]); };
  if (operation_ != Operation::Prelu) return slope(edge, dy, kept);
  return dy.writer->apply(Op::Choose, {kept(0), edge ? dy.writer->number(0) : dy, dy * kept(1 - edge)});
}

variable_list ArithmeticBackward::backward(const variable_list& gradients) {
  report_parameters();
  // Stock's operators do as well, where each gradient takes one of them and no launch.
  const bool is_costly = operation_ == Operation::Prelu || operation_ == Operation::Power ||
                         (reads() == 2 && (operation_ == Operation::Divide || !gradients[0].is_cpu())) ||
                         std::any_of(kept_, kept_ + 2, [](const auto& ref) { return ref && ref->has_formula(); });
  if (auto fused = sums_rows() ? std::nullopt : run_region(gradients[0], is_costly)) return std::move(*fused);

  Tensor values[2];
  const auto kept = [&](size_t index) {
    Tensor& value = values[index];
    if (value.defined()) return value;
    value = kept_[index]->get();
    if (!torch::autograd::get_current_graph_task_keep_graph()) kept_[index]->retire();
    if (!at::GradMode::is_enabled()) return value;
    return value =
               autograd::with_history(value, keeps_result() ? torch::autograd::Edge(getptr(), 0) : next_edge(index));
  };
  if (operation_ == Operation::Prelu) {
    auto [dx, dweight] = at::_prelu_kernel_backward(gradients[0], kept(0), kept(1));
    return {std::move(dx), std::move(dweight)};
  }
  Tensor dy = gradients[0];
  if (sums_rows()) {
    c10::DimVector sizes(dy.sizes());
    sizes.back() = int64_t(number_);
    dy = dy.expand(sizes);
  }
  variable_list out(num_outputs());
  // A divisor's gradient goes first, since it takes more room on the way.
  for (size_t edge = out.size(); edge-- > 0;) out[edge] = wanted(edge) ? slope(edge, dy, kept) : Tensor();
  return out;
}

variable_list ArithmeticBackward::backward_of_nothing() {
  report_parameters();
  return Pointwise::backward_of_nothing();
}

void ArithmeticBackward::report_parameters() const {
  for (const auto& ref : kept_) {
    if (const auto parameter = ref ? ref->parameter() : nullptr; parameter && parameter->overwritten())
      saved::host.report_parameter(recorded_in_, parameter->place_of_write());
  }
}

bool ArithmeticBackward::release() {
  const bool kept_any = reads() > 0;
  kept_[0] = kept_[1] = nullptr;
  return kept_any;
}

}  // namespace safe_ops::autograd
