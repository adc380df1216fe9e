#include "exports.h"

#include "../compat/autograd.h"
#include "host.h"
#include "watch.h"

namespace safe_ops::saved {
namespace {

int64_t references(const at::Tensor& tensor) {
  return compat::native_references(tensor.unsafeGetTensorImpl());
}

// Only a tensor that needs no gradient can be exported itself. Each view holds its root.
bool is_held(const at::Tensor& tensor, int64_t known) {
  return !tensor.requires_grad() && references(tensor) > known;
}

bool has_unknown_aliases(const at::Tensor& root, int64_t aliases) {
  return aliases > 0 && !(root.defined() && host.is_parameter(root) && host.python_alone_holds(root, aliases));
}

}  // namespace

bool may_be_exported(const at::Tensor& tensor, int64_t borrowed) {
  if (is_held(tensor, borrowed)) return true;
  const at::Tensor& root = root_of(tensor);
  // Besides its views, autograd and DDP hold a leaf.
  const int64_t views = !tensor.is_view() ? 0 : root.is_leaf() ? 1 : references(root);
  if (views && is_held(root, views)) return true;
  return has_unknown_aliases(root, owners_of(storage_of(tensor)) - views - root.is_alias_of(tensor));
}

bool may_be_exported(c10::StorageImpl* storage, const WeakTensor& root, const WeakTensor& view) {
  const at::Tensor whole(root.lock()), part(view.lock());
  const int64_t views = part.defined();
  if (views && is_held(part, 1)) return true;
  return (whole.defined() && is_held(whole, 1 + views)) ||
         has_unknown_aliases(whole, owners_of(storage) - whole.defined() - views);
}

}  // namespace safe_ops::saved
