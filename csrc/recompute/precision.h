// The process's switches that decide which bits an operator gives.
#pragma once

#include <array>

namespace safe_ops::recompute {

class Precision {
 public:
  static constexpr size_t kMostSwitches = 12;

  // Only oneDNN's switch matters to an operator that is no product. GELU is one that obeys it.
  static Precision current(bool for_product);

  // Sets the switches that differ, and returns what undoes that. Other threads see the change too.
  Precision impose() const;

 private:
  std::array<int, kMostSwitches> values_{};
  size_t count_ = 0;
};

}  // namespace safe_ops::recompute
