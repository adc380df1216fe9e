// Division by a number that is fixed for a launch. A GPU has no integer divider: `/` on 64 bits is a
// subroutine of dozens of instructions, and this is one multiplication (Granlund and Montgomery's method).
#pragma once

#include "launch.h"

namespace safe_ops::cuda {

class Divider {
 public:
  struct Result {
    int64_t quotient, remainder;
  };

  explicit Divider(int64_t divisor) : divisor_(divisor) {
    while ((uint64_t(1) << shift_) < uint64_t(divisor)) ++shift_;
    const __uint128_t excess = (uint64_t(1) << shift_) - uint64_t(divisor);
    multiplier_ = uint64_t((excess << 64) / uint64_t(divisor)) + 1;
  }

  SAFE_OPS_INLINE int64_t divisor() const { return divisor_; }

  // Exact for every n >= 0.
  SAFE_OPS_DEVICE Result divide(int64_t n) const {
    const int64_t quotient = int64_t((__umul64hi(uint64_t(n), multiplier_) + uint64_t(n)) >> shift_);
    return {quotient, n - quotient * divisor_};
  }

 private:
  int64_t divisor_;
  uint64_t multiplier_;
  int shift_ = 0;
};

}  // namespace safe_ops::cuda
