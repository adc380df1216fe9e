// dy * act'(...), which is an activation's backward pass.
#pragma once

#include "function.h"

namespace safe_ops::autograd {

// What a gate reads is its `evidence`. For an activation with a mask, that is the mask or else the output, to which the
// mask gives way if backward comes to keep that anyway. For the others it is the input.

// The ref that may give way, or null if the output does not tell or the mask is too small to be worth the trouble.
std::shared_ptr<recompute::Ref> mask_that_may_go(const Kept& mask, const Layout& layout, const Activation& act);

// The mask, from the evidence of an activation that has one. It is undefined if that is.
Tensor mask_from(const Tensor& evidence, const Layout& layout, const Activation& act);

// For a node whose edge 0 leads to the activation's input. The result can be differentiated again, batched and traced
// if that is called for, and then an input must come with its history.
Tensor gate(Function& node, const Activation& act, const Layout& layout, const Tensor& evidence, const Tensor& dy);

}  // namespace safe_ops::autograd
