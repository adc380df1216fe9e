#include "holders.h"

#include <ATen/SequenceNumber.h>

#include <atomic>

#include "../compat/autograd.h"
#include "copy.h"

namespace safe_ops::saved {
namespace {

constexpr size_t kFirstSweep = 16;

// The barriers that have been given holders. Each is in use until a sweep finds them all gone.
auto& with_holders = *new std::vector<Barrier*>;
std::atomic<bool> ever_held{false};

// It runs whenever the number of holders added has doubled, and moves the dead ones to `dropped`.
void sweep(std::vector<Holder>& dropped, Lock& held) {
  static size_t added = 0, next_sweep = kFirstSweep;
  if (++added < next_sweep) return;
  added = 0;
  for (Barrier* barrier : std::exchange(with_holders, {})) {
    for (Holder& holder : std::exchange(barrier->holders, {})) {
      (holder.tensor.expired() ? dropped : barrier->holders).push_back(std::move(holder));
    }
    added += barrier->holders.size();
    barrier->holders.empty() ? barrier->release(held) : with_holders.push_back(barrier);
  }
  next_sweep = std::max(kFirstSweep, 2 * added);
}

// NumPy and DLPack keep a raw pointer, and rely on the tensor to keep that memory alive, so it must stay where it is.
// NumPy makes the storage unresizable. DLPack holds a reference, beyond the caller's and those of views.
bool is_exported(const std::vector<Tensor>& aliases) {
  int64_t unexplained = 0;
  for (const Tensor& alias : aliases) {
    if (!alias.storage().resizable()) return true;
    const auto is_its_base = [&](const Tensor& other) { return alias.is_view() && other.is_same(root_of(alias)); };
    unexplained += compat::native_references(alias.unsafeGetTensorImpl()) - 1;
    unexplained -= std::any_of(aliases.begin(), aliases.end(), is_its_base);
  }
  return unexplained > 0;
}

}  // namespace

void add_holder(const Tensor& tensor, bool detached) {
  std::vector<Holder> dropped;  // freed after the lock
  Lock held = lock_barriers();
  sweep(dropped, held);
  Barrier* barrier = Barrier::find(storage_of(tensor));
  if (!barrier || barrier->holders.empty()) with_holders.push_back(barrier = Barrier::acquire(tensor));
  barrier->holders.push_back({WeakTensor(tensor.getIntrusivePtr()), detached, at::sequence_number::peek()});
  ever_held = true;
}

bool any_holders() {
  return ever_held;
}

bool has_holders(const Barrier& barrier, uint64_t since) {
  return std::any_of(barrier.holders.begin(), barrier.holders.end(),
                     [&](const Holder& holder) { return holder.sequence >= since && !holder.tensor.expired(); });
}

int64_t holders_on(const Tensor& tensor) {
  const Lock held = lock_barriers();
  const Barrier* barrier = Barrier::find(storage_of(tensor));
  const auto is_alive = [](const Holder& holder) { return holder.detached && !holder.tensor.expired(); };
  return barrier ? std::count_if(barrier->holders.begin(), barrier->holders.end(), is_alive) : 0;
}

bool separate_holders(const Tensor& target) {
  std::vector<Holder> holders;
  if (const Lock held = lock_barriers(); Barrier* barrier = Barrier::find(storage_of(target)))
    holders = barrier->holders;
  std::vector<Tensor> moving;
  bool all_separable = true;
  for (const Holder& holder : holders) {
    Tensor tensor(holder.tensor.lock());
    const auto is_listed = [&](const Tensor& listed) { return listed.is_same(tensor); };
    if (!tensor.defined() || !tensor.is_alias_of(target) || std::any_of(moving.begin(), moving.end(), is_listed))
      continue;
    all_separable = all_separable && holder.detached;
    // A hook that writes through its own alias means to reach the original.
    const bool is_written = root_of(tensor).is_same(root_of(target));
    if (holder.detached && !is_written && tensor.numel() > 0) moving.push_back(std::move(tensor));
  }
  if (is_exported(moving)) return false;
  if (const Lock held = lock_barriers(); Barrier* barrier = Barrier::find(storage_of(target))) {
    for (Holder& holder : barrier->holders) {
      if (holder.detached) holder.tensor.reset();
    }
  }
  if (moving.empty()) return all_separable;
  const std::vector<Copy> copies = copy_views(moving);
  const c10::VariableVersion counter(target._version());
  for (size_t i = 0; i < moving.size(); ++i) {
    moving[i].set_data(copies[i].values);
    moving[i].unsafeGetTensorImpl()->set_version_counter(counter);
  }
  return all_separable;
}

}  // namespace safe_ops::saved
