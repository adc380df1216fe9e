#include "recipe.h"

#include "../saved/exports.h"
#include "../saved/host.h"
#include "../saved/rebinding.h"
#include "../saved/watch.h"
#include "budget.h"
#include "cell.h"
#include "lock.h"
#include "shards.h"

namespace safe_ops::recompute {

namespace {

// NumPy and other processes keep their pointers, which shows in a storage that cannot be resized. A recipe must not
// hold on to a weight that has been gathered for one layer, either.
bool is_out_of_sight(const Tensor& tensor) {
  if (tensor.is_inference() || !tensor.storage().resizable()) return true;
  if (!compat::Callback::hears_of_raw_pointers(*saved::storage_of(tensor))) return true;
  return saved::host.is_parameter(tensor) && saved::is_gathered(saved::root_of(tensor));
}

}  // namespace

bool may_change_unseen(const Tensor& tensor) {
  return is_out_of_sight(tensor) || may_be_sharded(tensor);
}

bool is_worth_tagging(const Tensor& tensor) {
  const int64_t bytes = tensor.nbytes();
  return bytes >= smallest_tagged &&
         (tensor.is_cpu() || bytes >= smallest_launched || Budget::applies_to(tensor.device()));
}

Ingredient Ingredient::of(const Tensor& tensor, int64_t borrowed) {
  const auto unreliable = [&] { return Ingredient{{}, saved::Geometry::of(tensor), Origin::Unreliable}; };
  const bool under_budget = Budget::applies_to(tensor.device()), is_sharded = may_be_sharded(tensor);
  if (is_out_of_sight(tensor) || (is_sharded && !under_budget)) return unreliable();
  const LedgerLock lock;
  Ingredient made = owned(tensor);
  Cell& cell = *made.cell;
  if (cell.is_blank) return {};
  cell.standing.is_sharded = is_sharded;
  end_chain_at_edge(cell, tensor);
  // An export breaks the seal. What backward keeps anyway is no more at risk in a recipe.
  if (!cell.is_unexported && !is_sharded && cell.form() != Cell::Form::Kept) {
    if (saved::may_be_exported(tensor, borrowed)) return unreliable();
    cell.is_unexported = true;
  }
  made.origin = saved::host.is_parameter(tensor) ? Origin::Parameter : Origin::Ordinary;
  made.root = saved::WeakTensor(saved::root_of(tensor).getIntrusivePtr());
  if (tensor.is_view()) made.view = saved::WeakTensor(tensor.getIntrusivePtr());
  made.requires_grad = tensor.requires_grad();
  made.is_followed = cell.can_be_followed(under_budget);
  if (!made.is_followed && !cell.is_budgeted()) cell.end_chain();
  return made;
}

Ingredient Ingredient::owned(const Tensor& tensor) {
  Ingredient made{Cell::of(tensor), saved::Geometry::of(tensor), Origin::Private};
  made.counter = tensor.unsafeGetTensorImpl()->version_counter();
  made.version = made.counter.current_version();
  made.storage = saved::storage_of(tensor);
  return made;
}

Ingredient Ingredient::overwritten(const Tensor& tensor) {
  const bool under_budget = Budget::applies_to(tensor.device());
  const LedgerLock lock;
  Ingredient made{Cell::on(tensor), saved::Geometry::of(tensor)};
  made.is_overwritten = true;
  made.requires_grad = under_budget && tensor.requires_grad();
  if (!made.cell) return made;
  end_chain_at_edge(*made.cell, tensor);
  // Under a budget, the copy that its readers are about to get will do too.
  made.is_followed = made.cell->can_be_followed(under_budget) || (under_budget && made.cell->is_read_by_node());
  return made;
}

c10::Storage Ingredient::memory() const {
  c10::Storage found = counter.current_version() == version ? cell->memory() : c10::Storage();
  return found.unsafeGetStorageImpl() == storage ? std::move(found) : c10::Storage();
}

std::shared_ptr<saved::Watch> Ingredient::watch_on(const c10::Storage& memory) const {
  return saved::Watch::make_unsaved(geometry.in(memory, counter), root, view, origin == Origin::Parameter);
}

bool Recipe::is_spare(const Tensor& input, const Layout& layout) {
  return input.use_count() == 1 && input.storage().use_count() == 1 && fills_storage(input) && layout.matches(input);
}

}  // namespace safe_ops::recompute
