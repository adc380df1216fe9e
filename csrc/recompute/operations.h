// The arithmetic of stock's operators that programs can do.
#pragma once

#include "../launch/program.h"

namespace safe_ops::recompute {

enum class Operation {
  None,
  Copy,
  Negate,
  Add,
  Subtract,
  SubtractFrom,
  Multiply,
  Divide,
  Power,
  Tanh,
  Sigmoid,
  ScaleMasked,
  // Programs do only the derivatives of these.
  Sqrt,
  Rsqrt,
  Prelu,
  Sum,  // over the last dimension, as is Mean
  Mean,
};

inline bool is_large_enough_to_fuse(const Tensor& tensor) {
  return tensor.numel() >= std::max<int64_t>(smallest_fused, 1);
}

// A program cannot match the last bit of stock's tanh or sigmoid. So in a scope that routes, it computes them for such
// a tensor in the first place.
inline bool computes_curves_of(const Tensor& tensor) {
  return is_ordinary(tensor) && is_large_enough_to_fuse(tensor) && is_fusable(tensor.scalar_type()) &&
         !is_intercepted() && has_programs(tensor.device(), tensor.dim());
}

inline Op curve_of(Operation operation) {
  return operation == Operation::Tanh ? Op::Tanh : Op::Sigmoid;
}

}  // namespace safe_ops::recompute
