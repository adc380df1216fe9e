#include "recipe.h"

#include "../saved/exports.h"
#include "../saved/host.h"
#include "../saved/rebinding.h"
#include "../saved/watch.h"
#include "tag.h"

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

Ingredient Ingredient::of(const Tensor& tensor, int64_t borrowed, const std::shared_ptr<Value>& kept) {
  const auto unreliable = [&] { return Ingredient{{}, {}, {}, saved::Geometry::of(tensor), Origin::Unreliable}; };
  if (may_change_unseen(tensor)) return unreliable();
  auto tag = Tag::on(tensor);
  Ingredient made = owned(tensor);
  const bool is_watched = made.seal->state() == saved::Seal::State::Watched;
  // An export would have broken a tag. What backward keeps anyway is no more at risk in a recipe.
  if (!tag && !kept && !is_watched && saved::may_be_exported(tensor, borrowed)) return unreliable();
  made.kept = kept;
  made.origin = saved::host.is_parameter(tensor) ? Origin::Parameter : Origin::Ordinary;
  made.root = saved::WeakTensor(saved::root_of(tensor).getIntrusivePtr());
  if (tensor.is_view()) made.view = saved::WeakTensor(tensor.getIntrusivePtr());
  made.requires_grad = tensor.requires_grad();
  if (tag && is_watched) {
    tag->slots.clear();  // recipes will start from it, so it would stay even if its savers let go
  } else if (tag && tag->recipe) {
    made.tag = std::move(tag);
  }
  return made;
}

Ingredient Ingredient::owned(const Tensor& tensor) {
  return {{}, std::make_shared<saved::Seal>(tensor), {}, saved::Geometry::of(tensor), Origin::Private};
}

Ingredient Ingredient::overwritten(const Tensor& tensor) {
  Ingredient made;
  made.geometry = saved::Geometry::of(tensor);
  if (auto tag = Tag::on(tensor); tag && tag->recipe) made.tag = std::move(tag);
  return made;
}

bool Recipe::is_spare(const Tensor& input, const Layout& layout) {
  return input.use_count() == 1 && input.storage().use_count() == 1 && fills_storage(input) && layout.matches(input);
}

}  // namespace safe_ops::recompute
