#include "overwrite.h"

#include "../launch/devices.h"
#include "../saved/holders.h"
#include "../saved/scope.h"
#include "../saved/watch.h"
#include "locked_views.h"

namespace safe_ops::autograd {
namespace {

// Keeps a claim for as long as the graph lives.
struct ClaimKeeper final : torch::autograd::FunctionPreHook {
  explicit ClaimKeeper(std::shared_ptr<saved::Claim> kept) : claim(std::move(kept)) {}
  torch::autograd::variable_list operator()(const torch::autograd::variable_list& gradients) override {
    return gradients;
  }
  std::shared_ptr<saved::Claim> claim;
};

}  // namespace

Overwrite::Overwrite(const Tensor& target, bool recording, bool by_our_op) {
  const Locked lock = recording ? lock_on(target) : Locked::No;
  const bool lifts_ban = lock == Locked::Formerly || (lock == Locked::ByFunction && by_our_op) ||
                         (lock != Locked::No && saved::scope_has(&saved::Scope::unlock));
  if (saved::any_holders() && is_ordinary(target) && (lifts_ban || saved::Claim::covers(target))) {
    // Stock raises for a locked view now, and for a saved tensor only in backward, where its claim is checked.
    const bool separated = saved::separate_holders(target);
    TORCH_CHECK(separated || !lifts_ban, "a view that PyTorch forbids writing to is being modified inplace. ",
                saved::kHeldByHook);
  }
  if (lifts_ban && lock != Locked::Formerly) unlock(target);
  if (!is_ordinary(target) || target.is_inference()) return;
  const std::vector<Tensor> parts = unlock_splits_of(target);
  if (lifts_ban || !parts.empty()) claim_ = saved::Claim::on(target);
  if (lifts_ban) {
    claim_->mark_refused();
    roots_.push_back(saved::root_of(target));
  }
  for (const Tensor& part : parts) {
    refuse_when_used(part, claim_);
    if (roots_.empty() || !roots_.back().is_same(part._base())) roots_.push_back(saved::root_of(part));
  }
  version_ = target._version();
  // The kernels for Apple's GPUs take no mutable pointer to what they write.
  if (target.is_mps()) saved::storage_of(target)->mutable_data();
}

void Overwrite::recorded(const Tensor& target) {
  if (version_ && is_ordinary(target)) saved::note_no_write(saved::storage_of(target), *version_, target._version());
  for (const Tensor& root : std::exchange(roots_, {})) {
    if (const auto& history = root.grad_fn()) history->add_pre_hook(std::make_unique<ClaimKeeper>(claim_));
  }
}

}  // namespace safe_ops::autograd
