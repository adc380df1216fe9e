#include "loan.h"

#include "../launch/devices.h"
#include "claim.h"

namespace safe_ops::saved {
namespace {

// A TensorImpl's backend metadata follows it through detach(), and no further.
struct LentWatch final : c10::BackendMeta {
  explicit LentWatch(std::shared_ptr<Watch> held) : watch(std::move(held)) {}
  std::shared_ptr<Watch> watch;
};

std::shared_ptr<Watch> lent_watch(const Tensor& tensor) {
  const auto* lent = dynamic_cast<LentWatch*>(tensor.unsafeGetTensorImpl()->get_backend_meta());
  return lent ? lent->watch : nullptr;
}

}  // namespace

Tensor Loan::lend(const Tensor& tensor) {
  if (!is_ordinary(tensor) || lent_watch(tensor)) return tensor;
  storage_ = tensor.storage().getWeakStorageImpl();
  counter_ = tensor.unsafeGetTensorImpl()->version_counter();
  version_ = counter_.current_version();
  is_state_ = root_of(tensor).is_leaf();
  // Hooks tell parameters apart by their type, so those go as they are, with the version check alone.
  if (tensor.requires_grad() && tensor.is_leaf()) return tensor;
  Watch::drop_needless_copies();
  auto watch = Watch::make(tensor);
  watch->never_release();
  watch_ = watch;
  Tensor alias = alias_of(tensor);
  alias.unsafeGetTensorImpl()->set_backend_meta(c10::make_intrusive<LentWatch>(std::move(watch)));
  return alias;
}

void Loan::begin_replay() {
  if (is_state_) version_before_replay_ = counter_.current_version();
}

Tensor Loan::redeem(const Tensor& returned) const {
  if (!storage_ || !is_ordinary(returned)) return returned;
  const auto watch = lent_watch(returned);
  if (watch && watch == watch_.lock()) return watch->follow();
  // Otherwise a checkpoint has replayed the forward pass, or the hooks kept a view or a copy.
  const bool same_memory = returned.storage().unsafeGetStorageImpl() == storage_->_unsafe_get_target();
  const uint32_t seen = watch ? watch->version() : counter_.current_version();
  // A forward pass that clips a weight or refills a buffer does so again in the replay, and means to use the result.
  const bool rewritten = version_before_replay_ && seen != *version_before_replay_;
  TORCH_CHECK(!same_memory || seen == version_ || rewritten || Claim::unwritten_since(returned, version_),
              "one of the variables needed for gradient computation has been modified by an inplace operation, and "
              "safe_ops could not keep its values: a ",
              returned.toString(), " ", returned.sizes(),
              " was saved through checkpointing or other saved-tensor hooks. Run backward before the write, or clone "
              "the tensor.");
  return watch ? watch->follow() : returned;
}

}  // namespace safe_ops::saved
