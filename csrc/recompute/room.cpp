#include "room.h"

#include <ATen/Parallel.h>
#include <torch/csrc/autograd/graph_task.h>

#include "../compat/streams.h"
#include "../saved/direct.h"
#include "../saved/streams.h"
#include "allocators.h"
#include "deferral.h"
#include "ledger.h"
#include "operand.h"

namespace safe_ops::recompute {
namespace {

// Under the lock the ledger is in the middle of a change. A worker's caller may hold the GIL, which a free can need.
bool may_evict_here() {
  return !LedgerLock::is_held() && !at::in_parallel_region();
}

}  // namespace

int64_t Room::used() const {
  return allocators::bytes_allocated(device_) + older_;
}

void Room::begin() {
  if (has_begun_ && budget_ == Budget::in_force()) return;
  if (budget_ != Budget::in_force()) fitted_ = INT64_MAX;
  budget_ = Budget::in_force();
  TORCH_INTERNAL_ASSERT(budget_);
  allocators::announce_to(*this, device_);
  if (device_.is_cpu()) {
    allocators::count_since(budget_->since);
    older_ = budget_->older_bytes();
  }
  estimate_ = at_start_ = used();
  const bool is_capturing = device_.is_cuda() && compat::is_capturing(*saved::current_stream(device_));
  if (!is_capturing || limit_ == 0 || !budget_->is_automatic()) limit_ = budget_->limit(device_, at_start_);
  Budget::totals.limit = limit_;
  heap_allowance_ = at_start_ - older_ + policy::heap_allowance(limit_ - at_start_);
  if (fitted_ < limit_) fitted_ += policy::regrowth(fitted_);
  overshoot_ = {};
  is_near_ = budget_->was_pressed;
  is_pressed_ = has_saved_ = has_wide_ = false;
  threshold_ = 0;
  is_open_ = has_begun_ = true;
}

void Room::end(bool keeps_graph) {
  if (!keeps_graph) candidates_.unpin_all(), forget_wide_sizes();
  if (has_saved_) budget_->was_pressed = is_pressed_;
  has_begun_ = false;
  is_open_ = !candidates_.is_empty();
}

void Room::after_last_node() {
  if (is_open_ && pass_.expired()) end(/*keeps_graph=*/false);
}

// A pass that runs inside another, as a reentrant checkpoint's does, is a part of that one.
std::function<void()> Room::before_backward() {
  if (!is_open_ || !pass_.expired()) return {};
  if (device_.is_cpu()) older_ = budget_->older_bytes();
  auto token = std::make_shared<bool>(torch::autograd::get_current_graph_task_keep_graph());
  pass_ = token;
  return [this, token] { after_backward(/*keeps_graph=*/*token); };
}

void Room::after_backward(bool keeps_graph) {
  Operand::after_backward();
  {
    const LedgerLock lock;
    const uint64_t visit = Cell::next_visit();
    std::vector<std::shared_ptr<Cell>> pending;
    for (const auto& weak : std::exchange(stranded_, {})) {
      if (auto cell = weak.lock()) pending.push_back(std::move(cell));
    }
    while (!pending.empty()) {
      const auto cell = std::move(pending.back());
      pending.pop_back();
      cell->for_each_dependent([&](Cell& dependent) {
        if (!dependent.is_budgeted() || std::exchange(dependent.visit, visit) == visit) return;
        (dependent.is_read_by_node() ? left_behind_ : pending).push_back(dependent.shared_from_this());
      });
    }
    std::sort(left_behind_.begin(), left_behind_.end(),
              [](const auto& a, const auto& b) { return a->standing.born > b->standing.born; });
  }
  Ledger::of(device_).review();
  std::optional<LedgerLock> lock(std::in_place);
  pass_.reset();
  end(keeps_graph);
  const saved::Overshoot overshoot = std::exchange(overshoot_, {});
  threshold_ = 0;
  Budget::totals.overshoots += overshoot.peak > limit_;
  budget_->misjudged += overshoot.peak > limit_ && has_wide_;
  if (overshoot.peak <= limit_ || std::exchange(budget_->has_warned, true)) return;
  const int64_t limit = limit_;
  lock.reset();
  saved::host.warn_of_overshoot(device_, limit, overshoot);
}

std::shared_ptr<Cell> Room::next_left_behind() {
  if (left_behind_.empty()) return nullptr;
  auto cell = std::move(left_behind_.back());
  left_behind_.pop_back();
  cell->standing.is_left_behind = true;
  if (cell->form() == Cell::Form::Dropped) return cell;
  cell->forget_recipe();
  return next_left_behind();
}

bool Room::before_allocating(int64_t bytes, bool is_optional) {
  if (!is_open_ || (estimate_ += bytes) <= threshold_ || !may_evict_here()) return true;
  const saved::DirectDispatch direct;
  for (bool has_reconsidered = false;;) {
    const LedgerLock lock;  // anew each time, since refs leave as it ends
    const int64_t need = estimate_ = used() + bytes, halfway = at_start_ / 2 + ceiling() / 2;
    if (is_optional && need > ceiling() && bytes > ceiling() - at_start_) return false;
    is_near_ = is_near_ || need > halfway;
    threshold_ = is_near_ ? ceiling() : halfway;
    if (need <= ceiling()) return true;
    if (evict_one()) continue;
    if (is_optional) return false;
    if (overshoot_.peak > 0 || std::exchange(has_reconsidered, true)) {
      overshoot_ = {need, saved::bytes_held(device_).others, bytes};
      return true;
    }
    candidates_.reconsider();
  }
}

bool Room::fears_holes(int64_t bytes) const {
  return is_open_ && allocators::bytes_allocated(device_) + bytes > heap_allowance_;
}

// The free memory may be in pieces, so each further failure drops twice as much.
bool Room::after_failure(int64_t bytes, int earlier_failures) {
  if (!is_open_ || !may_evict_here()) return false;
  const saved::DirectDispatch direct;
  int64_t wanted = 0, freed = 0;
  for (const int64_t before = used(); freed <= wanted; freed = before - used()) {
    const LedgerLock lock;
    if (wanted == 0) {
      wanted = policy::after_failure(bytes, before, earlier_failures);
      ++Budget::totals.failures;
      is_near_ = true;
      candidates_.reconsider();
    }
    if (!evict_one()) break;
  }
  return freed > 0;
}

void Room::note_full() {
  const LedgerLock lock;
  fitted_ = std::min(fitted_, used());
  overshoot_.peak = std::min(overshoot_.peak, fitted_);
  threshold_ = 0;
}

int64_t Room::spare(int64_t needed) const {
  return budget_ ? policy::spare(ceiling() - used(), std::min(saved::bytes_held(device_).others, used()) - needed)
                 : INT64_MAX / 2;
}

bool Room::lacks(const Demand& demand, int64_t needed, bool in_scope) {
  if (in_scope) begin();
  return budget_ && policy::lacks_room(demand, spare(needed), used(), budget_->misjudged);
}

bool Room::note_if_wide(int64_t bytes) {
  const bool is_wide = policy::is_wide(bytes, spare(0));
  has_wide_ = has_wide_ || is_wide;
  return is_wide;
}

bool Room::evict_one() {
  const int64_t room = std::max(ceiling() - at_start_, saved::bytes_held(device_).others);
  const auto cell = candidates_.evict_one(room);
  if (!cell) return false;
  is_pressed_ = true;
  if (cell->is_read_by_node()) ++Budget::totals.dropped, Budget::totals.dropped_bytes += cell->bytes;
  return true;
}

void Room::note_written(Cell& cell) {
  begin();
  cell.standing.born = cell.standing.needed_at = candidates_.advance();
  if (!cell.recipe) return;
  Budget::totals.forward_time += policy::time_of(cell.recipe->work, cell.ledger.hardware());
  choose_sources(cell);
  products_ += cell.recipe->work.flops > 0;
}

// Stock frees a tensor that no node has saved. Here it may be the best place from which to rebuild others.
void Room::choose_sources(const Cell& cell) {
  const auto& ingredients = cell.recipe->ingredients;
  const bool in_graph =
      std::any_of(ingredients.begin(), ingredients.end(), [](auto& each) { return each.requires_grad; });
  for (const Ingredient& ingredient : ingredients) {
    Cell& from = *ingredient.cell;
    Standing& standing = from.standing;
    if (ingredient.is_overwritten) from.note_overwritten();
    if (ingredient.is_overwritten || from.is_parameter) continue;
    if (!standing.first_read_after) standing.first_read_after = products_;
    if (from.is_read_by_node()) continue;
    standing.needed_at = cell.standing.born;
    const bool is_slight = ingredient.origin == Ingredient::Origin::Private || from.bytes < smallest_tagged ||
                           policy::is_negligible(from.bytes, cell.bytes);
    standing.is_vital = standing.is_vital || (is_slight && !from.recipe);
    const bool is_start = !from.recipe || !ingredient.requires_grad;
    const bool is_shortcut = *standing.first_read_after < products_;  // as a residual stream is
    if (standing.is_vital || (is_near_ && in_graph && (is_start || is_shortcut || from.bytes < cell.bytes)))
      candidates_.pin(from);
  }
}

int64_t Room::note_saved(Cell& cell, bool in_scope) {
  if (in_scope && Budget::in_force()->begins_training()) has_begun_ = false;
  if (in_scope) begin();
  has_saved_ = true;
  cell.standing.needed_at = candidates_.advance();
  if (cell.recipe && cell.is_budgeted()) candidates_.add(cell);
  return cell.standing.needed_at;
}

void Room::note_rebuilt(Cell& cell) {
  const int pass = torch::autograd::get_current_graph_task_id();
  cell.standing.rebuilds = std::exchange(cell.standing.rebuilt_in, pass) == pass ? cell.standing.rebuilds + 1 : 1;
  ++Budget::totals.rebuilt;
  if (cell.recipe) Budget::totals.rebuild_time += policy::time_of(cell.recipe->work, cell.ledger.hardware());
}

void Room::note_kept(Cell& cell) {
  if (cell.standing.is_left_behind) return cell.forget_recipe();
  cell.standing.is_source ? candidates_.pin(cell) : candidates_.add(cell);
}

void Room::note_stranded(Cell& cell) {
  if (!pass_.expired()) stranded_.push_back(cell.weak_from_this());
}

}  // namespace safe_ops::recompute
