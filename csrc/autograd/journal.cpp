#include "journal.h"

#include "../compat/autograd.h"

namespace safe_ops::autograd {
namespace {

using at::Tensor;
using at::TensorGeometry;
using saved::root_of;

// A journal's ending costs a copy of the whole tensor if someone else writes next. So that a loop in which stock's
// writes alternate with ours stays linear, only a storage's first few journals have one, and those that hold a
// good share of the tensor anyway.
constexpr int64_t kFreeEndings = 4, kEndingShare = 4;

bool is_small_part(const Tensor& target) {
  return 2 * target.numel() < root_of(target).numel() && target.dtype() == root_of(target).dtype();
}

int64_t last_element(const TensorGeometry& view) {
  int64_t last = view.storage_offset();
  for (int64_t d = 0; d < view.dim(); ++d) last += (view.size(d) - 1) * view.stride(d);
  return last;
}

bool is_same(const TensorGeometry& a, const TensorGeometry& b) {
  return a.sizes() == b.sizes() && a.strides() == b.strides() && a.storage_offset() == b.storage_offset();
}

// Whether `region` is dense and holds all of `view`.
bool contains(const TensorGeometry& region, const TensorGeometry& view) {
  return last_element(region) - region.storage_offset() + 1 == region.numel() &&
         region.storage_offset() <= view.storage_offset() && last_element(view) <= last_element(region);
}

// `view`, in a copy of the dense `region`.
Tensor locate(const TensorGeometry& view, const Tensor& copy, const TensorGeometry& region) {
  const int64_t offset = view.storage_offset() - region.storage_offset() + copy.storage_offset();
  return copy.as_strided(view.sizes(), view.strides(), offset);
}

Tensor copy_of(const Tensor& view) {
  return saved::copy_views(view).front().values;
}

}  // namespace

Journal::Journal(const Tensor& root, int64_t earlier)
    : root_(root),
      counter_(root.unsafeGetTensorImpl()->version_counter()),
      dtype_(root.scalar_type()),
      earlier_(earlier) {}

bool Journal::continues_with(const Tensor& target) const {
  const Tensor& root = root_of(target);
  return last_version_ == root._version() && is_small_part(target) && is_same(root_, TensorGeometry(root)) &&
         compat::same_counter(counter_, root.unsafeGetTensorImpl()->version_counter());
}

size_t Journal::open_entry(const Tensor& target) {
  const Tensor& region = is_small_part(target) ? target : root_of(target);
  entries_.push_back({TensorGeometry(region), copy_of(saved::alias_of(region))});
  elements_ += region.numel();
  last_version_.reset();
  ending_.reset();
  undone_.reset();
  return entries_.size() - 1;
}

void Journal::close_entry(const Tensor& target) {
  if (!is_small_part(target)) return;
  last_version_ = target._version();
  if (earlier_ < kFreeEndings || kEndingShare * elements_ >= root_.numel()) {
    ending_ = saved::Watch::make_exact(root_of(target));
  }
}

Tensor Journal::restore(size_t entry, const TensorGeometry& view, const Tensor& live) {
  if (live.scalar_type() != dtype_ || !compat::same_counter(counter_, live.unsafeGetTensorImpl()->version_counter())) {
    return {};
  }
  const auto& [region, old] = entries_[entry];
  if (is_same(region, view)) return saved::alias_of(old);
  if (contains(region, view)) return locate(view, old, region);
  if (!contains(root_, view) || !undo_from(entry, live)) return {};
  return copy_of(locate(view, undone_, root_));
}

bool Journal::undo_from(size_t entry, const Tensor& live) {
  if (!undone_.defined() || undone_to_ < entry) {
    if (!ending_ && last_version_ != live._version()) return false;
    undone_ =
        copy_of(ending_ ? ending_->get()
                        : saved::alias_of(live).as_strided(root_.sizes(), root_.strides(), root_.storage_offset()));
    undone_to_ = entries_.size();
  }
  while (undone_to_ > entry) {
    const auto& [region, old] = entries_[--undone_to_];
    locate(region, undone_, root_).copy_(old);
  }
  return true;
}

}  // namespace safe_ops::autograd
