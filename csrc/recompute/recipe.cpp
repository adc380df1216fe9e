#include "recipe.h"

#include "../saved/exports.h"
#include "../saved/host.h"
#include "../saved/rebinding.h"
#include "../saved/watch.h"
#include "cell.h"
#include "lock.h"

namespace safe_ops::recompute {

// NumPy and other processes keep their pointers, which shows in a storage that cannot be resized. FSDP frees a
// parameter's memory between forward and backward, through a second tensor that it has on the same storage. A recipe
// must not hold on to a weight that has been gathered for one layer, either.
bool may_change_unseen(const Tensor& tensor) {
  if (tensor.is_inference() || !tensor.storage().resizable()) return true;
  if (!compat::Callback::hears_of_raw_pointers(*saved::storage_of(tensor))) return true;
  if (!saved::host.is_parameter(tensor)) return false;
  return saved::is_gathered(saved::root_of(tensor)) ||
         (saved::owners_of(saved::storage_of(tensor)) > (tensor.is_view() ? 2 : 1) && saved::host.is_distributed());
}

Ingredient Ingredient::of(const Tensor& tensor, int64_t borrowed) {
  const auto unreliable = [&] { return Ingredient{{}, saved::Geometry::of(tensor), Origin::Unreliable}; };
  if (may_change_unseen(tensor)) return unreliable();
  const LedgerLock lock;
  Ingredient made = owned(tensor);
  Cell& cell = *made.cell;
  if (cell.is_blank) return {};
  // An export breaks the seal. What backward keeps anyway is no more at risk in a recipe.
  if (!cell.is_unexported && cell.form() != Cell::Form::Kept) {
    if (saved::may_be_exported(tensor, borrowed)) return unreliable();
    cell.is_unexported = true;
  }
  made.origin = saved::host.is_parameter(tensor) ? Origin::Parameter : Origin::Ordinary;
  made.root = saved::WeakTensor(saved::root_of(tensor).getIntrusivePtr());
  if (tensor.is_view()) made.view = saved::WeakTensor(tensor.getIntrusivePtr());
  made.requires_grad = tensor.requires_grad();
  made.is_followed = cell.can_be_followed();
  if (!made.is_followed) cell.end_chain();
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
  const LedgerLock lock;
  Ingredient made{Cell::on(tensor), saved::Geometry::of(tensor)};
  made.is_overwritten = true;
  made.is_followed = made.cell && made.cell->can_be_followed();
  return made;
}

c10::Storage Ingredient::memory() const {
  c10::Storage found = counter.current_version() == version ? cell->memory() : c10::Storage();
  return found.unsafeGetStorageImpl() == storage ? std::move(found) : c10::Storage();
}

bool Recipe::is_spare(const Tensor& input, const Layout& layout) {
  return input.use_count() == 1 && input.storage().use_count() == 1 && fills_storage(input) && layout.matches(input);
}

}  // namespace safe_ops::recompute
