#include "budget.h"

#include "../launch/devices.h"
#include "../saved/scope.h"
#include "allocators.h"
#include "lock.h"

namespace safe_ops::recompute {
namespace {

auto& imposed = *new std::shared_ptr<Budget>;

}  // namespace

Budget::Budget(std::optional<int64_t> bytes) : since(allocators::start_counting()), bytes_(bytes) {}

void Budget::impose(std::shared_ptr<Budget> budget) {
  const LedgerLock lock;
  imposed.swap(budget);
  has_been_imposed_ = true;
}

const std::shared_ptr<Budget>& Budget::in_force() {
  return imposed;
}

bool Budget::applies_to(c10::Device device) {
  return (device.is_cpu() || device.is_cuda()) && saved::scope_has(&saved::Scope::budget);
}

void Budget::include(const at::Tensor& tensor) {
  if (tensor.is_cpu() && is_ordinary(tensor))
    older_.emplace(saved::storage_of(tensor), tensor.storage().getWeakStorageImpl());
}

int64_t Budget::older_bytes() {
  int64_t sum = 0;
  for (auto each = older_.begin(); each != older_.end();) {
    const auto storage = each->second.lock();
    if (storage && !allocators::is_counted(storage->_mutable_data_ptr_no_checks().get(), since))
      sum += storage->nbytes();
    each = storage ? std::next(each) : older_.erase(each);
  }
  return sum;
}

// A GPU is asked before each step, since libraries and other processes come and go. The CPU is asked once: memory that
// malloc keeps for us after a step would look like someone else's.
int64_t Budget::limit(c10::Device device, int64_t used) {
  if (bytes_) return *bytes_;
  if (!device.is_cpu()) return saved::host.bytes_available(device, used);
  if (!on_cpu_) on_cpu_ = saved::host.bytes_available(device, used);
  return *on_cpu_;
}

bool Budget::begins_training() {
  if (bytes_ || std::exchange(has_trained_, true)) return false;
  on_cpu_.reset();
  return true;
}

}  // namespace safe_ops::recompute
