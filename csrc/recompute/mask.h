// An activation's mask, which gives way to the activation's output if backward comes to keep that anyway.
#pragma once

#include "../launch/layout.h"
#include "../saved/watch.h"

namespace safe_ops::recompute {

class Mask final : public saved::Value {
 public:
  // Null if the output does not tell where the gradient passes, or if the mask is too small to be worth the trouble.
  static std::shared_ptr<Mask> make(const Tensor& bits, const Layout& layout, const Activation& act);

  Mask(Tensor bits, Layout layout, const Activation& act)
      : layout_(std::move(layout)), act_(act), bits_(std::move(bits)) {}

  void give_way_to(const Tensor& output);

  // The bits, which are computed again if they have gone.
  Tensor get() override;

  // Undefined while the mask has its bits.
  Tensor output();

 private:
  const Layout layout_;
  const Activation act_;
  Tensor bits_;
  std::shared_ptr<saved::Watch> output_;
  std::mutex mutex_;
};

}  // namespace safe_ops::recompute
