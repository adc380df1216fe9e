#include "recipe.h"

#include "../saved/host.h"
#include "../saved/watch.h"
#include "tag.h"

namespace safe_ops::recompute {

// NumPy and other processes keep their pointers, which shows in a storage that cannot be resized. FSDP frees a
// parameter's memory between forward and backward, through a second tensor that it has on the same storage.
bool may_change_unseen(const Tensor& tensor) {
  if (tensor.is_inference() || !tensor.storage().resizable()) return true;
  if (!compat::Callback::hears_of_raw_pointers(*saved::storage_of(tensor))) return true;
  if (!saved::host.is_parameter(tensor)) return false;
  const int64_t owners = compat::native_references(saved::storage_of(tensor)) - saved::watches_on(tensor);
  return owners > (tensor.is_view() ? 2 : 1) && saved::host.is_distributed();
}

Ingredient Ingredient::of(const Tensor& tensor, const std::shared_ptr<Value>& kept) {
  if (may_change_unseen(tensor)) return {{}, {}, {}, saved::Geometry::of(tensor), Origin::Unreliable};
  const Tensor& root = saved::root_of(tensor);
  auto tag = Tag::on(tensor);
  Ingredient made = owned(tensor);
  made.kept = kept;
  made.origin = saved::host.is_parameter(tensor) ? Origin::Parameter
                : tag || !root.is_leaf()         ? Origin::Computed
                                                 : Origin::Outside;
  made.root = saved::WeakTensor(root.getIntrusivePtr());
  made.is_view = tensor.is_view();
  made.requires_grad = tensor.requires_grad();
  if (tag && made.seal->state() == saved::Seal::State::Watched) {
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
