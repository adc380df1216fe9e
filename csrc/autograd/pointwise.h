// Element-wise nodes, whose backward passes run as one program wherever nothing can see the gradients in between.
//
// Each op has a node of its own, with stock's edges. The first that backward reaches looks below itself for a region of
// such nodes that nothing else leads to. It computes all the gradients that leave the region, and those nodes only pass
// them on. That fuses a hand-written norm, activation or gate, however it is spelled.
#pragma once

#include "../recompute/operations.h"
#include "function.h"

namespace safe_ops::autograd {

// It has at most two edges, and reads at most two tensors.
class Pointwise : public Function {
 public:
  using Function::Function;
  using Saved = c10::function_ref<Symbol(const std::shared_ptr<recompute::Ref>&)>;

  virtual bool is_fusable() const = 0;

  // The gradient for an edge, before any sum over what was broadcast.
  virtual Symbol derivative(size_t edge, Symbol dy, Saved saved) const = 0;

 protected:
  friend class Region;

  virtual int reads() const = 0;
  virtual bool reads_parameter() const = 0;
  virtual bool passes_on(size_t /*edge*/) const { return false; }  // the gradient's values as they are
  virtual bool sums_rows() const { return false; }

  // Runs the region that begins here. It gives nothing where that cannot be done, or would gain nothing.
  std::optional<variable_list> run_region(const Tensor& dy, bool even_alone);

  variable_list backward_of_nothing() override;

 private:
  struct Ahead {
    int pass;
    Tensor gradients[2];
  };

  c10::SmallVector<Ahead, 1> ahead_;
};

}  // namespace safe_ops::autograd
