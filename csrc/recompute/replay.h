// The recipe that runs a stock operator again. It needs no kernel of ours, and so serves every device.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "../saved/scope.h"
#include "draw.h"
#include "operations.h"
#include "precision.h"
#include "recipe.h"

namespace safe_ops::recompute {

inline bool is_given(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().defined();
}

// In the list that indexing takes, some may be left out.
inline bool is_list_of_tensors(const c10::IValue& value) {
  return value.isTensorList() || value.isOptionalTensorList();
}

// A Python number reaches an operator as a tensor.
inline bool is_number(const Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->is_wrapped_number() && tensor.is_cpu() &&
         (tensor.scalar_type() == at::kDouble || tensor.scalar_type() == at::kLong);
}

inline c10::Scalar number_in(const Tensor& tensor) {
  if (tensor.scalar_type() == at::kLong) return *tensor.const_data_ptr<int64_t>();
  return *tensor.const_data_ptr<double>();
}

class Replay final : public Recipe {
 public:
  // For an in-place operator, call this before it runs. `bytes` is the size of the first output, which is the result.
  // Every tensor must be ordinary.
  Replay(c10::OperatorHandle op, std::vector<c10::IValue> arguments, int64_t bytes, bool picks);

  Tensor run(std::vector<Tensor>& inputs, const Layout& layout) const override;
  std::string name() const override { return c10::toString(op_.operator_name()); }
  bool has_formula(const Layout& layout) const override;  // these two are in formulas.cpp
  Symbol formula(ProgramWriter& program, c10::ArrayRef<Symbol> inputs, const Layout& layout) const override;

  // The copies of small arguments that may change unseen. Take them, and hold them until the recipe has been offered.
  std::vector<Tensor> copies;
  Operation operation = Operation::None;
  Precision precision;
  std::optional<Draw> draw;

 private:
  enum class Form { Tensor, List, OptionalList, Number };

  struct Gap {
    size_t index;
    Form form;
    c10::SmallVector<bool, 8> given = {};  // for each item of a list
  };

  void add_ingredient(const Tensor& tensor, int64_t bytes, int64_t borrowed);

  c10::OperatorHandle op_;
  bool in_place_, was_routed_ = saved::routing();
  std::vector<c10::IValue> arguments_;  // without their tensors
  c10::SmallVector<Gap, 3> gaps_;
};

}  // namespace safe_ops::recompute
