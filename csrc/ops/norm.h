// What the norms share, once each has checked its arguments and chosen a layout.
#pragma once

#include "../launch/layout.h"
#include "ops.h"

namespace safe_ops::ops {

// Whether the kernels can read the per-channel state and the residual. The input has a kernel, and channels.
bool operands_fit(const Tensor& input, const NormArguments& args);

struct Normalized {
  Tensor output, constants;
};

// Runs the kernels and records the node. `name` begins the node's name.
Normalized normalize(const char* name, const Tensor& input, const Layout& layout, const Shape& shape,
                     const NormArguments& args, Write write);

}  // namespace safe_ops::ops
