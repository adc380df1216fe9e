// Locked views: those that stock forbids writing to, because it could not derive their history from their base again.
//
// They are the outputs of split, chunk and unbind, and the views that a custom Function returns, as the one behind a
// full backward hook does. The first kind has the history of any view, and only needs the ban lifted. For the second,
// a detour first puts the Function's node into the history of the base. Nothing happens until a write comes.
#pragma once

#include "../saved/claim.h"

namespace safe_ops::autograd {

enum class Locked {
  No,
  Formerly,    // it has been unlocked, but stock would still refuse the write
  ByFunction,  // by a custom Function
  BySplit,
};

// Views of leaves and views made under no_grad count as not locked: their errors are left to stock.
Locked lock_on(const at::Tensor& tensor);

// Lifts the ban from a locked view, and from its relatives, which stock would refuse to use after the write.
void unlock(const at::Tensor& view);

// Call before any write to a tensor. The outputs of splits of its memory then stay usable, as slices of it do.
// It returns those that it has unlocked.
std::vector<at::Tensor> unlock_splits_of(const at::Tensor& tensor);

// Stock allows that write, but would refuse to use one of those views afterwards.
void refuse_when_used(const at::Tensor& view, const std::shared_ptr<saved::Claim>& claim);

// Call when an operator has made `views` of `parent`, so that unlock() can find the relatives.
void note_views(const at::Tensor& parent, c10::ArrayRef<at::Tensor> views, bool is_split);

}  // namespace safe_ops::autograd
