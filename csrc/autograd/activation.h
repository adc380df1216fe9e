// The autograd Functions of the activations and of the residual add.
#pragma once

#include "norm.h"
#include "pointwise.h"

namespace safe_ops::autograd {

// The nodes below an activation or an in-place add, when those are a norm's and perhaps an add's.
//
// Each op has a node of its own, with stock's edges, so that hooks and partial backward passes see what they would on
// stock. But if backward finds that nothing can see the gradients in between, the activation's node has the whole chain
// computed in one go, and the nodes below only pass the results on. The edges keep those nodes alive.
struct Chain {
  NormBackward* norm = nullptr;
  bool through_add = false;
  // Given if the activation keeps nothing itself, because its input is what the norm computed.
  std::shared_ptr<const Normalization> input = {};

  // The chain that an op on `tensor` would extend, or an empty one.
  static Chain below(const Tensor& tensor);
};

// Edges: input.
class ActivationBackward : public Pointwise {
 public:
  // `kept` is the mask if the activation has one, else its input.
  ActivationBackward(edge_list&& edges, const Activation& act, Layout layout, Kept kept, Chain chain)
      : Pointwise(std::move(edges)),
        act_(act),
        chain_(std::move(chain)),
        layout_(std::move(layout)),
        kept_(std::move(kept)) {}

  std::string name() const override { return name_with(chain_.through_add); }

  // For an activation that can_keep_output, once the output has its recipe.
  void keep_output(const Tensor& output) {
    kept_ = Kept::shared(output);
    act_ = reading_output(act_);
  }

  bool is_fusable() const override {
    return suits_programs(act_.kind) && !chain_.norm && kept_.ref() && safe_ops::is_fusable(layout_.scalar_type());
  }

 protected:
  Symbol derivative(size_t, Symbol dy, Saved saved) const override {
    return dy.writer->apply(Op::Gate, {saved(kept_.ref()), dy}, at::kFloat, act_.kind);
  }

  int reads() const override { return 1; }
  bool reads_parameter() const override { return bool(kept_.ref()->parameter()); }
  variable_list backward(const variable_list& gradients) override;
  bool release() override;

  std::string name_with(bool add) const;

  // dy * act'(...).
  Tensor gate(const Tensor& dy);

  // Runs the norm's backward pass now, if nothing can tell. `gated` receives the gated gradient, if it is given.
  bool run_chain(const Tensor& dy, Tensor* gated);

  Activation act_;
  Chain chain_;

 private:
  Layout layout_;
  Kept kept_;
};

// act(input + alpha * other), where the activation is none or has a mask. Edges: input, other.
class AddBackward final : public ActivationBackward {
 public:
  AddBackward(edge_list&& edges, const Activation& act, Layout layout, Kept mask, double alpha, Chain chain)
      : ActivationBackward(std::move(edges), act, std::move(layout), std::move(mask), std::move(chain)),
        alpha_(alpha) {}

  std::string name() const override { return name_with(/*add=*/true); }

 private:
  friend struct Chain;
  variable_list backward(const variable_list& gradients) override;

  double alpha_;
};

}  // namespace safe_ops::autograd
