// Keeps one device within the budget: nothing is dropped until an allocation would pass the limit.
#pragma once

#include "../saved/host.h"
#include "budget.h"
#include "candidates.h"

namespace safe_ops::recompute {

class Room {
 public:
  explicit Room(c10::Device device) : device_(device) {}

  // The allocators call these three, on any thread and in the middle of any operator.
  bool before_allocating(int64_t bytes, bool is_optional = false);  // refuses an optional one that cannot fit
  bool after_failure(int64_t bytes, int earlier_failures);          // says whether it has freed anything
  void note_full();                                                 // an allocation has succeeded only after that

  bool is_open() const { return is_open_; }
  bool fears_holes(int64_t bytes) const;  // on the CPU, before an allocation. See pages.h

  // Call the rest with the ledgers' lock held.
  std::function<void()> before_backward();  // returns what must run when the pass ends, or nothing
  void note_written(Cell& cell);
  int64_t note_saved(Cell& cell, bool in_scope);  // returns the position, for `note_read`
  void note_read(int64_t position) { candidates_.move_to(position); }
  void note_rebuilt(Cell& cell);
  void note_kept(Cell& cell);
  void note_stranded(Cell& cell);  // backward is done with it, but recipes are not
  void after_last_node();

  // For deferred tensors. `needed` is the bytes among those saved that the running operator reads.
  int64_t spare(int64_t needed) const;
  bool lacks(const Demand& demand, int64_t needed, bool in_scope);
  bool note_if_wide(int64_t bytes);

  // A dropped cell that has outlasted the backward pass of its ingredients, as one on a branch that was only logged
  // does. It would have the optimizer copy the weights, so it is to be kept for good.
  std::shared_ptr<Cell> next_left_behind();

 private:
  void begin();
  void after_backward(bool keeps_graph);
  void end(bool keeps_graph);
  void choose_sources(const Cell& cell);
  bool evict_one();
  int64_t used() const;
  int64_t ceiling() const { return std::max(std::min(limit_ - policy::slack(limit_), fitted_), overshoot_.peak); }

  const c10::Device device_;
  Candidates candidates_;
  std::shared_ptr<Budget> budget_;
  std::atomic<bool> is_open_{false};  // it hears of allocations
  bool has_begun_ = false;            // this step
  std::weak_ptr<void> pass_;          // alive until the running backward pass ends

  int64_t limit_ = 0, older_ = 0, at_start_ = 0;
  int64_t fitted_ = INT64_MAX;  // what the device held when it last turned out to be full
  bool is_near_ = false, is_pressed_ = false, has_saved_ = false, has_wide_ = false;
  int64_t products_ = 0;

  // Frees are not heard of, so this only grows. The allocator is asked once it has passed the threshold.
  std::atomic<int64_t> estimate_{0}, threshold_{0};

  std::atomic<int64_t> heap_allowance_{0};  // in the bytes that the CPU's allocator has counted

  // This step's highest peak above the limit. Staying below that afterwards would gain nothing.
  saved::Overshoot overshoot_;

  std::vector<std::weak_ptr<Cell>> stranded_;
  std::vector<std::shared_ptr<Cell>> left_behind_;
};

}  // namespace safe_ops::recompute
