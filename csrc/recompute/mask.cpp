#include "mask.h"

#include "../launch/launch.h"
#include "counts.h"

namespace safe_ops::recompute {

std::shared_ptr<Mask> Mask::make(const Tensor& bits, const Layout& layout, const Activation& act) {
  const bool output_tells = stock_saves_output(act.kind, /*in_place=*/true) && act.a >= 0;
  if (!bits.defined() || !output_tells || bits.numel() < smallest_tagged / 4) return nullptr;
  return std::make_shared<Mask>(bits, layout, act);
}

void Mask::give_way_to(const Tensor& output) {
  auto watch = saved::Watch::make_exact(output);
  Tensor dropped;  // freed after the lock
  const std::lock_guard<std::mutex> lock(mutex_);
  if (output_) return;
  output_.swap(watch);
  std::swap(bits_, dropped);
  count(Event::MaskDropped);
}

Tensor Mask::output() {
  std::unique_lock<std::mutex> lock(mutex_);
  const auto watch = output_;
  lock.unlock();
  return watch ? layout_.conform(watch->get()) : Tensor();
}

Tensor Mask::get() {
  if (const std::lock_guard<std::mutex> lock(mutex_); !output_) return bits_;
  const Tensor x = output(), unused = layout_.empty(), bits = layout_.empty_mask();
  Forward call{layout_.dtype(), layout_.flat()};
  call.stages[0] = {address(x), nullptr, act_};
  call.y = unused.mutable_data_ptr();
  call.mask = bits.mutable_data_ptr<uint8_t>();
  Launch(layout_.device()).forward(call);
  return bits;
}

}  // namespace safe_ops::recompute
