// The node of a product, a sum, a power or the like, where it may be part of a fused backward pass.
#pragma once

#include "pointwise.h"

namespace safe_ops::autograd {

using recompute::Operation;

// Edges: the operator's tensors. It keeps what stock's node would, as the guard's hooks do.
class ArithmeticBackward final : public Pointwise {
 public:
  // Make it before the operator runs. Where `other` is undefined or a Python number, `number` takes its place.
  ArithmeticBackward(Operation operation, const Tensor& self, const Tensor& other, double number);

  // Makes the node the history of the operator's result.
  static void record(const compat::NodePtr& node, const Tensor& result);

  std::string name() const override;
  bool is_fusable() const override { return true; }

 private:
  variable_list backward(const variable_list& gradients) override;
  variable_list backward_of_nothing() override;
  bool release() override;
  Symbol derivative(size_t edge, Symbol dy, Saved saved) const override;
  int reads() const override { return bool(kept_[0]) + bool(kept_[1]); }
  bool reads_parameter() const override;
  bool passes_on(size_t edge) const override;
  bool sums_rows() const override { return operation_ == Operation::Sum || operation_ == Operation::Mean; }

  void keep(size_t index, const Tensor& tensor);
  bool keeps_result() const;
  void report_parameters() const;

  template <class Value, class Read>
  Value slope(size_t edge, const Value& dy, const Read& kept) const;

  Operation operation_;
  bool has_number_;
  double number_;                            // or the length of the rows that a sum adds up
  std::shared_ptr<recompute::Ref> kept_[2];  // the two tensors, or first the result
  const saved::Scope& recorded_in_ = *saved::current_scope();
};

}  // namespace safe_ops::autograd
