// Writing a program over tensors, and running it. See math/program.h.
#pragma once

#include <atomic>

#include "layout.h"

namespace safe_ops {

// The fewest elements for which a program pays for its writing.
inline std::atomic<int64_t> smallest_fused{1 << 15};

// Whether a program can compute in that dtype, and whether it can load and store it.
inline bool is_fusable(c10::ScalarType dtype) {
  return dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf;
}

inline bool is_loadable(c10::ScalarType dtype) {
  return is_fusable(dtype) || dtype == at::kBool;
}

// Whether programs can run over tensors of that many dimensions there. It may block, to check a GPU's kernels.
bool has_programs(c10::Device device, size_t dims);

// Likewise, but it never blocks, and is false until has_programs() has been true.
bool has_checked_programs(c10::Device device, size_t dims);

class ProgramWriter;

// A value of a program. Its arithmetic is not rounded.
struct Symbol {
  ProgramWriter* writer = nullptr;
  uint8_t index = 0;

  explicit operator bool() const { return writer; }
};

// All tensors broadcast to the domain's sizes, and are walked in its order. For sums, its last dimension must be its
// innermost, and makes the rows.
class ProgramWriter {
 public:
  explicit ProgramWriter(Layout domain) : domain_(std::move(domain)) {}
  ProgramWriter(const ProgramWriter&) = delete;

  const Layout& domain() const { return domain_; }
  bool can_sum() const;

  // Give each load its tensor before the program runs. One that has another dtype or does not broadcast is refused.
  Symbol load(c10::ScalarType dtype);
  Symbol load(const Tensor& tensor);
  [[nodiscard]] bool give(Symbol loaded, Tensor tensor);
  Symbol as_bits(Symbol loaded, const Layout& layout);  // its tensor is the mask of one that lies so

  Symbol number(double value);
  Symbol apply(Op op, c10::ArrayRef<Symbol> inputs, c10::ScalarType rounded_to = at::kFloat, Act kind = Act::None);

  // These come last. A tensor lies as the domain does, or has one element for each row.
  void store(Symbol value, const Tensor& tensor);
  Tensor store_bits(Symbol value);
  Tensor store_column_sums(Symbol value);  // the sum of the result's rows gives them

  void run();

 private:
  struct Operand {
    Tensor tensor;
    std::optional<Layout> bits = {};
  };

  Symbol append(Op op, Type type, size_t slot, c10::ArrayRef<Symbol> inputs = {});
  int64_t part_rows() const;
  void lay_out(Program& program) const;

  Layout domain_;
  c10::SmallVector<Instruction, 48> code_;
  c10::SmallVector<Operand, 8> operands_;
  c10::SmallVector<float, 12> numbers_;
};

#define SAFE_OPS_OPERATOR(sign, op)                 \
  inline Symbol operator sign(Symbol a, Symbol b) { \
    return a.writer->apply(Op::op, {a, b});         \
  }                                                 \
  inline Symbol operator sign(Symbol a, double b) { \
    return a sign a.writer->number(b);              \
  }                                                 \
  inline Symbol operator sign(double a, Symbol b) { \
    return b.writer->number(a) sign b;              \
  }
SAFE_OPS_OPERATOR(+, Add)
SAFE_OPS_OPERATOR(-, Subtract)
SAFE_OPS_OPERATOR(*, Multiply)
SAFE_OPS_OPERATOR(/, Divide)
#undef SAFE_OPS_OPERATOR

inline Symbol operator-(Symbol a) {
  return a.writer->apply(Op::Negate, {a});
}

}  // namespace safe_ops
