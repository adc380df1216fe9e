#include "locked_views.h"

#include <ATen/MemoryOverlap.h>
#include <torch/csrc/autograd/functions/basic_ops.h>

#include <list>
#include <map>

#include "../saved/holders.h"
#include "function.h"

namespace safe_ops::autograd {
namespace {

namespace impl = torch::autograd::impl;
using torch::autograd::CreationMeta;
using torch::autograd::Edge;

// Sends a view's share of its base's gradient along edge 1, in place of straight on along edge 0.
struct Detour final : torch::autograd::Node {
  using Node::Node;
  std::string name() const override { return "SafeDetourBackward"; }
  variable_list apply(variable_list&& gradients) override {
    const Tensor& dy = gradients[0];
    return {dy.defined() ? dy.new_zeros({}).expand_as(dy) : dy, dy};
  }
};

// Stands in for the history of a view until that is derived again, which happens when the view is next used.
class Outdated final : public torch::autograd::Node {
 public:
  Outdated(const Tensor& view, std::shared_ptr<saved::Claim> claim)
      : Node(/*sequence_nr=*/uint64_t(0)), view_(view.getIntrusivePtr()), claim_(std::move(claim)) {}

  ~Outdated() override {
    if (!view_.expired()) claim_->mark_refused();
  }

  variable_list apply(variable_list&&) override {
    TORCH_INTERNAL_ASSERT(false, "no edge leads to an outdated history");
  }

 private:
  saved::WeakTensor view_;
  std::shared_ptr<saved::Claim> claim_;
};

// One output of a custom Function with the views that were taken of it, or the outputs of one split.
struct Family {
  bool needs_detour;
  std::shared_ptr<Family> outer;              // the family of the tensor that the Function made its view of
  std::list<saved::WeakTensor> members = {};  // guarded by the barriers' lock
  const c10::TensorImpl* head = nullptr;      // the Function's output, of which the other members are parts
  bool is_hook = false;                       // the Function is a full backward hook's, which passes the gradient on
};

// The families of the splits that no write has followed yet, by their version counter. The barriers' lock guards it.
auto& splits = *new std::map<std::pair<const void*, const Family*>, std::weak_ptr<Family>>;

const void* counter_of(const Tensor& tensor) {
  return compat::identity(tensor.unsafeGetTensorImpl()->version_counter());
}

std::shared_ptr<Family> family_of_split(const void* counter) {
  const std::shared_ptr<Family> family(new Family{false, nullptr}, [counter](const Family* ended) {
    const std::unique_ptr<const Family> freed_after_the_lock(ended);
    const saved::Lock held = saved::lock_barriers();
    splits.erase({counter, ended});
  });
  const saved::Lock held = saved::lock_barriers();
  splits[{counter, family.get()}] = family;
  return family;
}

// A tensor's place in a family. It lies in a slot of the tensor's autograd state that only leaves have a use for, and
// so goes when the tensor does, and is not handed on by detach().
class Member final : public torch::autograd::PostAccumulateGradHook {
 public:
  static void join(const Tensor& tensor, const std::shared_ptr<Family>& family, bool as_head) {
    if (tensor.is_view()) impl::set_post_acc_grad_hooks(tensor, std::make_unique<Member>(tensor, family, as_head));
  }

  static std::shared_ptr<Family> family_of(const Tensor& tensor) {
    const auto* member = tensor.is_view() ? dynamic_cast<Member*>(impl::post_acc_grad_hooks(tensor).get()) : nullptr;
    return member ? member->family_ : nullptr;
  }

  Member(const Tensor& tensor, std::shared_ptr<Family> family, bool as_head) : family_(std::move(family)) {
    const saved::Lock held = saved::lock_barriers();
    place_ = family_->members.emplace(family_->members.end(), tensor.getIntrusivePtr());
    if (as_head) family_->head = tensor.unsafeGetTensorImpl();
  }

  ~Member() override {
    const saved::WeakTensor self = *place_;  // freed after the lock
    const saved::Lock held = saved::lock_barriers();
    if (family_->head == self._unsafe_get_target()) family_->head = nullptr;
    family_->members.erase(place_);
  }

  void operator()(const Tensor&) override {}

 private:
  std::shared_ptr<Family> family_;
  std::list<saved::WeakTensor>::iterator place_;
};

CreationMeta creation_of(const Tensor& tensor) {
  const auto* view = impl::get_view_autograd_meta(tensor);
  return view && view->has_bw_view() ? view->get_creation_meta() : CreationMeta::DEFAULT;
}

bool is_locked(const Tensor& tensor) {
  const CreationMeta creation = creation_of(tensor);
  return creation == CreationMeta::IN_CUSTOM_FUNCTION || creation == CreationMeta::MULTI_OUTPUT_NODE;
}

// After a write that went round a locked view, its own history no longer describes its values, if it has any.
bool has_current_history(const Tensor& view) {
  return !view.requires_grad() || impl::get_view_autograd_meta(view)->get_attr_version() == view._version();
}

// Makes a view an ordinary one, whose history is derived from its base's when it is next used.
void derive_from_base(const Tensor& view) {
  constexpr uint32_t kFarVersion = 1u << 31;
  auto* meta = impl::get_view_autograd_meta(view);
  const bool was_locked = is_locked(view);
  meta->set_creation_meta(CreationMeta::DEFAULT);
  meta->set_attr_version(view._version() + kFarVersion);
  meta->output_nr_ = 0;
  meta->retains_grad_ =
      meta->retains_grad_ && !was_locked;  // then its hook stays on the old node, which a detour reaches
}

struct Unlocking {
  Tensor view;
  Edge detour;  // where its share of the base's gradient is to go, if not straight on
};

// The family of a locked view. One that has none yet becomes the head of its own.
std::shared_ptr<Family> family_for(const Tensor& view) {
  auto family = Member::family_of(view);
  if (!family) Member::join(view, family = std::make_shared<Family>(Family{true, nullptr}), /*as_head=*/true);
  if (family->head == view.unsafeGetTensorImpl()) {
    const auto& node = impl::get_view_autograd_meta(view)->grad_fn_;
    family->is_hook = node && node->name() == "BackwardHookFunctionBackward";
  }
  return family;
}

// Whether anything watches the gradient that passes a view's own node.
bool is_observed(const Tensor& view) {
  const auto& node = impl::get_view_autograd_meta(view)->grad_fn_;
  return node && (!node->tensor_pre_hooks().empty() || !node->retains_grad_hooks().empty() ||
                  !node->pre_hooks().empty() || !node->post_hooks().empty());
}

// Appends the members of a family that can be unlocked.
void gather(const Family& family, const Tensor& base, std::vector<Unlocking>& found) {
  saved::Lock held = saved::lock_barriers();
  const c10::TensorImpl* head = family.head;
  const std::list<saved::WeakTensor> members = family.members;
  held.unlock();
  bool covered = !family.needs_detour;
  for (const saved::WeakTensor& alive : members) {
    const Tensor member(alive.lock());
    if (!member.defined() || !is_locked(member) || !member._base().is_same(base)) continue;
    const bool detours = !covered || is_observed(member);
    if ((family.needs_detour || detours) && !has_current_history(member)) continue;
    if (detours && at::has_internal_overlap(member) == at::MemOverlap::Yes) continue;
    found.push_back({member, detours ? impl::gradient_edge(member) : Edge()});
    covered = covered || member.unsafeGetTensorImpl() == head;
  }
}

// A Function that returns a view of its input may change the gradient, as gradient reversal does. That must not reach
// later uses of the input itself, which has no right history after the write. So the views get a base of their own,
// and the old one a history that raises.
Tensor part_from_input(const Tensor& base, const std::vector<Unlocking>& relatives) {
  Tensor own = torch::autograd::make_variable(saved::alias_of(base), impl::gradient_edge(base));
  impl::set_version_counter(own, impl::version_counter(base));
  for (const Unlocking& relative : relatives) {
    const_cast<torch::autograd::ViewInfo&>(impl::get_view_autograd_meta(relative.view)->get_backward_view()).base_ =
        own;
  }
  const auto error = compat::make_node<torch::autograd::Error>(
      "safe_ops: a custom Function returned a view of this tensor, which has been modified inplace, and the tensor was "
      "used afterwards. Clone the Function's output before writing to it.",
      edge_list{impl::gradient_edge(base)});
  impl::get_autograd_meta(base)->retains_grad_ = false;
  impl::set_gradient_edge(base, Edge(error, error->add_input_metadata(base)));
  return own;
}

}  // namespace

Locked lock_on(const Tensor& tensor) {
  if (!tensor.is_view() || !is_ordinary(tensor)) return Locked::No;
  const CreationMeta creation = creation_of(tensor);
  if (creation == CreationMeta::DEFAULT) return Member::family_of(tensor) ? Locked::Formerly : Locked::No;
  const auto& base = tensor._base();
  if (!is_locked(tensor) || (base.is_leaf() && base.requires_grad())) return Locked::No;
  return creation == CreationMeta::IN_CUSTOM_FUNCTION ? Locked::ByFunction : Locked::BySplit;
}

void unlock(const Tensor& view) {
  Tensor base = saved::root_of(view);
  std::vector<std::shared_ptr<Family>> families{family_for(view)};
  const auto changes_gradient = [&] {
    return families.back()->needs_detour && !families.back()->is_hook && base.requires_grad();
  };
  while (!changes_gradient() && families.back()->outer) families.push_back(families.back()->outer);
  std::vector<Unlocking> relatives;
  for (auto family = families.rbegin(); family != families.rend(); ++family) gather(**family, base, relatives);
  if (changes_gradient() && !relatives.empty()) base = part_from_input(base, relatives);
  impl::materialize_autograd_meta(base);
  for (const auto& [relative, detour] : relatives) {
    derive_from_base(relative);
    if (!detour.is_valid()) continue;
    connect(compat::make_node<Detour>(edge_list{impl::gradient_edge(base), detour}), relative, /*overwritten=*/true);
  }
  // An outer view's history was derived before the inner detours were in place.
  for (const Unlocking& relative : relatives) derive_from_base(relative.view);
}

std::vector<Tensor> unlock_splits_of(const Tensor& tensor) {
  std::vector<std::shared_ptr<Family>> families;  // freed after the lock
  std::vector<saved::WeakTensor> members;
  const void* counter = counter_of(tensor);
  saved::Lock held = saved::lock_barriers();
  for (auto each = splits.lower_bound({counter, nullptr}); each != splits.end() && each->first.first == counter;) {
    if (const auto& family = families.emplace_back(each->second.lock()))
      members.insert(members.end(), family->members.begin(), family->members.end());
    each = splits.erase(each);
  }
  // Stock's error also protects what a hook has kept.
  const saved::Barrier* barrier = members.empty() ? nullptr : saved::Barrier::find(saved::storage_of(tensor));
  const bool is_held = barrier && saved::has_holders(*barrier);
  held.unlock();
  std::vector<Tensor> unlocked;
  for (const saved::WeakTensor& alive : members) {
    const Tensor member(alive.lock());
    if (is_held || !member.defined() || creation_of(member) != CreationMeta::MULTI_OUTPUT_NODE) continue;
    // A new history would leave a view's hooks behind. Whether a recorded write to it is allowed is not decided here.
    if (is_observed(member) || (member.is_same(tensor) && at::GradMode::is_enabled())) continue;
    derive_from_base(member);
    unlocked.push_back(member);
  }
  return unlocked;
}

void refuse_when_used(const Tensor& view, const std::shared_ptr<saved::Claim>& claim) {
  auto& history = impl::get_view_autograd_meta(view)->grad_fn_;
  if (!history) return claim->mark_refused();  // giving it one would make it need a gradient
  history = compat::make_node<Outdated>(view, claim);
}

void note_views(const Tensor& parent, c10::ArrayRef<Tensor> views, bool is_split) {
  if (!is_split && !parent.is_view()) return;
  if (!is_ordinary(parent) || parent.is_inference()) return;
  auto family = Member::family_of(parent);
  const CreationMeta creation = creation_of(parent);
  const bool differentiable = at::GradMode::is_enabled();
  if (is_locked(parent)) {
    family = family_for(parent);
  } else if (is_split && differentiable && saved::scope_has(&saved::Scope::unlock)) {
    if (creation != CreationMeta::DEFAULT) {
      // A split would hide that its input was made under no_grad.
      for (const Tensor& view : views) impl::get_view_autograd_meta(view)->set_creation_meta(creation);
      return;
    }
    family = family_of_split(counter_of(parent));
  } else if (creation != CreationMeta::DEFAULT || is_split) {
    return;
  }
  if (!family) return;
  for (const Tensor& view : views) {
    // Without grad mode, this may be the forward of a custom Function, which is about to give the view a history.
    Member::join(view, differentiable ? family : std::make_shared<Family>(Family{true, family}), !differentiable);
  }
}

}  // namespace safe_ops::autograd
