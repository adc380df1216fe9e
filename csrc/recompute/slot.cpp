#include "slot.h"

#include <ATen/record_function.h>

#include "../saved/host.h"
#include "mask.h"
#include "offers.h"
#include "policy.h"
#include "rebuilt.h"

namespace safe_ops::recompute {
namespace {

// The tags whose recipes this thread has last refused for want of a gain. An ingredient that is going to be saved at
// all usually is within a few operators.
constexpr size_t kMostRefused = 4;
thread_local c10::SmallVector<std::weak_ptr<Tag>, kMostRefused> refused;

// safe_ops/_tools/memory/events.py reads these.
void mark(const Tensor& tensor, const char* reason) {
  if (!marking.load(std::memory_order_relaxed)) return;
  const auto address = reinterpret_cast<uintptr_t>(tensor.storage().data());
  RECORD_FUNCTION(c10::str("safe_ops::memory why ", address, ' ', reason), c10::ArrayRef<const c10::IValue>());
}

}  // namespace

std::shared_ptr<Slot> Slot::keep(const Tensor& tensor, bool recompute, bool exact) {
  auto slot = std::make_shared<Slot>();
  slot->is_parameter_ = saved::host.is_parameter(tensor);
  recompute = recompute && !slot->is_parameter_ && is_ordinary(tensor);
  const auto tag = recompute ? Tag::on(tensor) : nullptr;
  Event verdict = Event::NoRecipe;
  if (auto rebuilt = tag ? adopt(*tag, verdict) : nullptr) {
    slot->cast_of_ = rebuilt->parameter();
    slot->recipe_ = Rebuilt::add_consumer(std::move(rebuilt), tensor);
  } else {
    slot->watch_ =
        exact ? saved::Watch::make_exact(tensor, slot->is_parameter_) : saved::Watch::make(tensor, slot->is_parameter_);
  }
  if (!recompute) return slot;

  if (slot->watch_) {
    count(verdict);
    if (verdict != Event::KeptAnyway) mark(tensor, name_of(verdict));
    if (verdict == Event::NoGain) {
      if (refused.size() == kMostRefused) refused.erase(refused.begin());
      refused.push_back(tag);
    }
    if (verdict == Event::NoGain || (tag && !tag->slots.empty())) {
      slot->may_change_ = true;
      tag->slots.push_back(slot);
    }
    if (verdict != Event::KeptAnyway) note_kept(tensor, tag.get());
  }
  release_spent_pins(verdict == Event::NoGain ? nullptr : tag.get());
  return slot;
}

std::shared_ptr<Rebuilt> Slot::adopt(Tag& tag, Event& verdict) {
  verdict = Event::KeptAnyway;
  if (tag.seal.state() == saved::Seal::State::Watched) return nullptr;
  verdict = Event::Used;
  if (auto in_use = tag.rebuilt.lock()) return in_use;
  const Plan plan(tag);
  verdict = plan.verdict();
  return verdict == Event::Used ? carry_out(plan) : nullptr;
}

std::shared_ptr<Rebuilt> Slot::carry_out(const Plan& plan) {
  std::vector<Tensor> newly_kept;
  auto rebuilt = plan.adopt(newly_kept);
  for (const Tensor& tensor : newly_kept) {
    mark(tensor, "kept: other tensors are rebuilt from it");
    note_kept(tensor, Tag::on(tensor).get());
  }
  return rebuilt;
}

// What may go now that backward keeps this tensor's storage.
void Slot::note_kept(const Tensor& tensor, Tag* tag) {
  if (const auto mask = tag ? tag->mask.lock() : nullptr) {
    if (const Tensor output = tag->tensor(); output.defined()) mask->give_way_to(output);
    tag->slots.clear();
  }
  for (const auto& weak : decltype(refused)(refused)) {  // a copy, since this may be called again from within
    const auto other = weak.lock();
    if (other && !other->slots.empty() && other->is_made_from(tensor)) reconsider(*other);
  }
}

void Slot::reconsider(Tag& tag) {
  const Tensor tagged = tag.tensor();  // which stays alive meanwhile
  if (!tagged.defined()) return;
  const Plan plan(tag);
  if (plan.verdict() != Event::Used) return;
  const auto slots = std::exchange(tag.slots, {});
  const auto rebuilt = carry_out(plan);
  for (const auto& weak : slots) {
    const auto slot = weak.lock();
    if (!slot) continue;
    auto recipe = Rebuilt::add_consumer(rebuilt, slot->watch_->watched());
    std::shared_ptr<saved::Watch> dropped;  // freed after the lock
    const saved::Lock held = saved::lock_barriers();
    if (!slot->may_change_) continue;
    slot->recipe_.swap(recipe);
    slot->watch_.swap(dropped);
  }
}

void Slot::settle() {
  if (!may_change_) return;
  const saved::Lock held = saved::lock_barriers();
  may_change_ = false;
}

Tensor Slot::get() {
  settle();
  return watch_ ? watch_->get() : recipe_->get();
}

Tensor Slot::peek() {
  settle();
  return watch_ ? watch_->get() : recipe_->peek();
}

}  // namespace safe_ops::recompute
