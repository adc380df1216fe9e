// Programs: chains of element-wise arithmetic that a back end runs in one pass over memory.
//
// The elements form rows. Instruction i computes value i at each element from earlier values, in float, and then rounds
// it to its type, as an operator of its own would have.
#pragma once

#include "activations.h"

namespace safe_ops {

enum class Type : uint8_t { Float, BFloat16, Half, Bool, Bit };  // Bit is laid out as a mask

// Each op, with the number of values that it reads.
#define SAFE_OPS_ARITHMETIC(ROW) \
  ROW(Copy, 1)                   \
  ROW(Negate, 1)                 \
  ROW(Add, 2)                    \
  ROW(Subtract, 2)               \
  ROW(Multiply, 2)               \
  ROW(Divide, 2)                 \
  ROW(Choose, 3)                 \
  ROW(Tanh, 1)                   \
  ROW(Sigmoid, 1)

// The `slot` of a Number is its place among the numbers, that of Activate and Gate is an Act, and that of the last
// three is an operand. A ColumnSum has a row of floats for each part of the rows. Nothing is loaded after a Store.
#define SAFE_OPS_OPS(ROW)  \
  SAFE_OPS_ARITHMETIC(ROW) \
  ROW(Activate, 1) ROW(Gate, 2) ROW(Number, 0) ROW(RowSum, 1) ROW(Load, 0) ROW(Store, 1) ROW(ColumnSum, 1)

#define SAFE_OPS_ROW(op, ...) op,
enum class Op : uint8_t { SAFE_OPS_OPS(SAFE_OPS_ROW) };
#undef SAFE_OPS_ROW

SAFE_OPS_INLINE constexpr int inputs_of(Op op) {
#define SAFE_OPS_ROW(row, count) op == Op::row ? count:
  return SAFE_OPS_OPS(SAFE_OPS_ROW) 0;
#undef SAFE_OPS_ROW
}

// A program gives an activation no parameters.
SAFE_OPS_INLINE constexpr bool suits_programs(Act kind) {
  return is_smooth(kind) && !can_keep_output({kind, 1});
}

struct Instruction {
  Op op;
  Type type;
  uint8_t slot;
  bool varies;  // along a row
  uint8_t inputs[3];
};

struct Program {
  static constexpr int kMostDims = 5, kMostOperands = 28, kMostNumbers = 40, kLongest = 192;

  // In elements. An operand that is stored has a step of 1, or of 0 if it has one element for each row.
  struct Operand {
    void* data;
    int64_t step, strides[kMostDims];
  };

  const Instruction* code;  // on the host
  int length, dims;
  int64_t sizes[kMostDims];  // which number the rows, from the inside out
  int64_t rows, columns, part_rows;
  Operand operands[kMostOperands];
  float numbers[kMostNumbers];

  SAFE_OPS_INLINE bool has(Op op) const {
    bool found = false;
    for (int i = 0; i < length; ++i) found = found || code[i].op == op;
    return found;
  }
};

}  // namespace safe_ops
