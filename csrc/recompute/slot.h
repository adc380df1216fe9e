// Choosing the form in which backward keeps a tensor: a recipe if the policy allows, and otherwise a watch.
#pragma once

#include "../saved/watch.h"
#include "counts.h"

namespace safe_ops::recompute {

class Plan;
class Rebuilt;
class Tag;

// What one node keeps of one tensor. A watch may give way to a recipe later, as that on the sigmoid's output in
// `x * x.sigmoid()` does once the product has saved `x`.
class Slot final : public saved::Value {
 public:
  // With `exact` unset, a write that bumps no version shows through a watch, as it does on stock.
  static std::shared_ptr<Slot> keep(const at::Tensor& tensor, bool recompute, bool exact);

  // Call in backward, before watch() and parameter(). From then on the slot stays as it is.
  void settle();

  at::Tensor get() override;
  at::Tensor peek() override;

  // Null if there is a recipe instead.
  const std::shared_ptr<saved::Watch>& watch() const { return watch_; }

  // The watch on the parameter that the tensor is, or is a cast of. It may be null.
  saved::Watch* parameter() const { return is_parameter_ ? watch_.get() : cast_of_.get(); }

 private:
  static void note_kept(const at::Tensor& tensor, Tag* tag);
  static std::shared_ptr<Rebuilt> adopt(Tag& tag, Event& verdict);
  static std::shared_ptr<Rebuilt> carry_out(const Plan& plan);
  static void reconsider(Tag& tag);

  std::shared_ptr<saved::Watch> watch_, cast_of_;
  std::shared_ptr<saved::Value> recipe_;
  bool is_parameter_ = false;
  std::atomic<bool> may_change_{false};  // cleared under the barriers' lock
};

}  // namespace safe_ops::recompute
