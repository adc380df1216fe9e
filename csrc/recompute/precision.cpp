#include "precision.h"

#include "../compat/switches.h"

namespace safe_ops::recompute {
using compat::kSwitches;

static_assert(std::size(kSwitches) <= Precision::kMostSwitches);

Precision Precision::current(bool for_product) {
  Precision now;
  now.count_ = for_product ? std::size(kSwitches) : 1;
  for (size_t i = 0; i < now.count_; ++i) now.values_[i] = kSwitches[i].get();
  return now;
}

Precision Precision::impose() const {
  const Precision before = current(count_ > 1);
  for (size_t i = 0; i < count_; ++i) {
    if (values_[i] != before.values_[i]) kSwitches[i].set(values_[i]);
  }
  return before;
}

}  // namespace safe_ops::recompute
