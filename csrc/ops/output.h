// Where an op's result goes, and the bookkeeping that follows the kernel.
#pragma once

#include <ATen/MemoryOverlap.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/InferenceMode.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>

#include "../autograd/gate.h"
#include "../autograd/overwrite.h"
#include "../autograd/sparing.h"
#include "../recompute/ledger.h"
#include "../recompute/stages.h"
#include "ops.h"

namespace safe_ops::ops {

// Made before the op takes any reference to its input, since sparing goes by use counts.
class Output {
 public:
  // Raises stock's error if the input is to be overwritten, and may not be.
  Output(const Tensor& input, Write write, bool recording) : input_(input), in_place_(write != Write::None) {
    if (!in_place_) return;
    TORCH_CHECK(!input.is_inference() || c10::InferenceMode::is_enabled(),
                "Inplace update to inference tensor outside InferenceMode is not allowed. You can make a clone to get "
                "a normal tensor before doing inplace update.");
    overwrite_.emplace(input, recording, /*by_our_op=*/true);
    torch::autograd::check_inplace(input, recording);
    at::assert_no_internal_overlap(input);
    if (recording && write != Write::InPlace) sparing_.prepare(input, write == Write::SparingRouted ? 1 : 0);
  }

  bool in_place() const { return in_place_; }

  // What the kernel is to fill. `x` is the input, or a copy of it in `layout`, which may be overwritten.
  Tensor buffer_for(const Tensor& x, const Layout& layout) const {
    return in_place_ || !x.is_same(input_) ? x : layout.empty();
  }

  // Call after `buffer` has been filled. A strided input cannot be a kernel's output, and is copied to here.
  Tensor commit(const Tensor& buffer) const {
    if (!in_place_) return buffer;
    if (!buffer.is_same(input_)) {
      const at::AutoDispatchBelowADInplaceOrView unrecorded;
      input_.copy_(buffer);
    }
    if (!input_.is_inference()) torch::autograd::impl::bump_version(input_);
    return input_;
  }

  // Returns the result's cell. It has one if there is a recipe, or a mask that the result can stand in for.
  template <class NodePointer>
  std::shared_ptr<recompute::Cell> record(const NodePointer& node, const Tensor& result, recompute::Stages stages,
                                          const std::shared_ptr<recompute::Ref>& mask) {
    auto cell = stages || mask ? recompute::Ledger::offer(result, std::move(stages).finish()) : nullptr;
    if (const recompute::LedgerLock lock; cell) cell->mask = mask;
    autograd::connect(node, result, in_place_);
    recorded();
    return cell;
  }

  // Call this alone if it is a stock op that has recorded the write.
  void recorded() {
    if (overwrite_) overwrite_->recorded(input_);
    sparing_.attach(input_);
  }

  // Call it before the kernel, if that overwrites the input.
  recompute::Ingredient input_as_ingredient() const {
    return in_place_ ? recompute::Ingredient::overwritten(input_) : recompute::Ingredient::of(input_, /*borrowed=*/0);
  }

 private:
  const Tensor& input_;
  bool in_place_;
  std::optional<autograd::Overwrite> overwrite_;
  autograd::Sparing sparing_;
};

inline recompute::Stages stages_of(const Layout& layout, const Tensor& operand) {
  return recompute::Stages::reading(layout, operand, recompute::Ingredient::of(operand, /*borrowed=*/1));
}

}  // namespace safe_ops::ops
