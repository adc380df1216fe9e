// The autograd Function of a norm (+ residual) (+ activation).
#pragma once

#include <functional>
#include <unordered_map>

#include "norm_derivatives.h"

namespace safe_ops::autograd {

// The collectives of a batch that is spread over processes. Each maps this process's float64 vector to the
// whole batch's: see Backend::moments and Backward::sums.
struct Exchange {
  std::function<Tensor(const Tensor&)> moments, sums;
};

// What a norm keeps of its forward pass. An activation that follows may share it, and keep nothing itself.
struct Normalization {
  Layout layout;
  Shape shape;
  Kept input;  // unless backward has no need of it
  Kept constants;
  mutable std::shared_ptr<recompute::Cell> latest_output = {};  // under the ledgers' lock

  // These run the forward kernel, since other arithmetic could put an element on the other side of a kink.
  Tensor output() const;
  Tensor output(const Tensor& x, const Tensor& numbers) const;  // from the two above, unpacked
  Tensor mask(const Activation& act) const;
  Tensor mask(const Activation& act, const Tensor& x, const Tensor& numbers) const;
};

class NormBackward final : public Function {
 public:
  enum Edges { kInput, kWeightEdge, kBiasEdge, kResidual };  // the last only if there is a residual

  struct State {
    const char* name = nullptr;  // of the norm
    Layout layout;
    Shape shape;
    Activation act;
    bool training = false;
    double eps = 0;
    bool has_residual = false;
    bool has_input = false;
    std::shared_ptr<const Normalization> source;
    Kept mask;      // where the activation's input cannot be computed again...
    Kept residual;  // ...unless the activation has no mask
    c10::DimVector weight_sizes, bias_sizes;
    std::shared_ptr<Exchange> exchange;
  };

  NormBackward(edge_list&& edges, State state) : Function(std::move(edges)), state_(std::move(state)) {}

  std::string name() const override;

  const char* prefix() const { return state_.name; }
  bool exchanges() const { return state_.exchange != nullptr; }

  // The rest serves a Chain.
  bool can_be_chained_to(const Tensor& output) const;

  // Null unless the values that `output` holds now can be computed again from what this node keeps.
  std::shared_ptr<const Normalization> source_of(const Tensor& output) const;

  // Computes this node's results for the running pass, from the gradient of an activation that follows it. `gated`
  // receives the gradient of the activation's input, if it is given. Returns false if the node has been released.
  bool run_ahead(const Tensor& dy, const Activation& act, const Tensor& mask, Tensor* gated);

  // After run_ahead(), a tensor to send this node in place of its gradient, which takes no extra memory.
  Tensor token();

  std::shared_ptr<recompute::Cell> cell;  // of the output, if there is no activation

 private:
  struct Unpacked {
    Tensor input, constants, mask, residual;
    Activation act;
  };

  struct Ahead {
    Tensor token;
    variable_list gradients;
  };

  variable_list backward(const variable_list& gradients) override;
  Unpacked unpack() const;
  variable_list with_kernels(const Unpacked& kept, const Tensor& dy, bool wants_gated) const;
  variable_list differentiable(const Unpacked& kept, const Tensor& dy);
  variable_list with_operators(const Unpacked& kept, const Tensor& dy);
  Tensor mask_of(const Unpacked& kept) const;
  NormForm form() const;
  variable_list shaped(variable_list gradients) const;
  bool release() override;

  std::unordered_map<int, Ahead> ahead_;  // by backward pass
  State state_;
};

}  // namespace safe_ops::autograd
