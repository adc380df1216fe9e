// A budget as the user has set it, and what it has cost so far.
#pragma once

#include <ATen/core/Tensor.h>

#include <unordered_map>

namespace safe_ops::recompute {

// Call the members that are not static with the ledgers' lock held.
class Budget {
 public:
  // With no size, it is what each device can give.
  explicit Budget(std::optional<int64_t> bytes);

  // Memory is the process's, so one budget is in force at a time: the one that was imposed last.
  static void impose(std::shared_ptr<Budget> budget);
  static const std::shared_ptr<Budget>& in_force();

  static bool is_in_use() { return has_been_imposed_.load(std::memory_order_relaxed); }

  // Whether this thread's scope asks for one, and one can be kept on that device.
  static bool applies_to(c10::Device device);

  // Counts a CPU tensor even if it is older than the budget.
  void include(const at::Tensor& tensor);
  int64_t older_bytes();  // of those that are still alive

  // `used` is what the budget counts on the device just now.
  int64_t limit(c10::Device device, int64_t used);
  bool is_automatic() const { return !bytes_; }

  // Call when a tensor is saved. It is true the first time for "auto", whose limit must then be read again: a script
  // runs operators long before it trains, and loads its data in between.
  bool begins_training();

  const uint64_t since;  // the number of the first CPU allocation that it counts
  bool has_warned = false;
  bool was_pressed = false;  // the last step had to drop something
  int misjudged = 0;         // the steps that went over it after a wide tensor had seemed to fit

  // Of all this process's budgets. The times are modelled, and only their ratio means anything.
  struct Totals {
    int64_t dropped, dropped_bytes, rebuilt, failures, overshoots;
    int64_t deferred, tiles, whole;  // operators that began a deferred tensor, and how those were computed
    double forward_time, rebuild_time;
    int64_t limit;  // of the latest step
  };
  static inline Totals totals{};

 private:
  static inline std::atomic<bool> has_been_imposed_{false};
  std::optional<int64_t> bytes_, on_cpu_;
  bool has_trained_ = false;
  std::unordered_map<const c10::StorageImpl*, c10::weak_intrusive_ptr<c10::StorageImpl>> older_;
};

}  // namespace safe_ops::recompute
