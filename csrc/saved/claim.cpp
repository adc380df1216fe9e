#include "claim.h"

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/graph_task.h>

#include "../compat/autograd.h"
#include "../launch/devices.h"
#include "holders.h"
#include "late_reads.h"
#include "thread_state.h"

namespace safe_ops::saved {
namespace {

auto& with_refused = *new std::vector<Barrier*>;

Claim::Access present_access() {
  // A custom Function's node is numbered before its forward runs, and that is the one place where forward-mode AD is
  // off. What the Function writes there is its own doing, so the write counts as earlier than the node.
  const bool in_function = !c10::AutogradState::get_tls_state().get_fw_grad_mode() && !c10::InferenceMode::is_enabled();
  const uint64_t next = at::sequence_number::peek();
  return {in_function && next ? next - 1 : next, at::RecordFunction::currentThreadId(),
          torch::autograd::get_current_graph_task_id()};
}

}  // namespace

Claim::Claim(const at::Tensor& tensor)
    : counter_(tensor.unsafeGetTensorImpl()->version_counter()),
      version_(counter_.current_version()),
      first_version_(version_) {}

Claim::~Claim() {
  if (!barrier_) return;
  Lock held = lock_barriers();
  (access_ ? barrier_->accessed : barrier_->claims).erase(place_);
  if (access_) count_accessed_claims(-1);
  if (access_ && overwritten()) barrier_->last_conflict = std::max(falls_, barrier_->last_conflict.value_or(0));
  barrier_->release(held);
}

std::shared_ptr<Claim> Claim::on(const at::Tensor& tensor) {
  if (!is_ordinary(tensor) || tensor.is_inference()) return nullptr;
  settle();
  const Lock held = lock_barriers();
  if (Barrier* barrier = Barrier::find(storage_of(tensor)); barrier && !barrier->claims.empty()) {
    Claim& last = *barrier->claims.back();
    if (last.shares_counter_with(tensor) && !last.overwritten() && barrier->raise()) {
      if (auto shared = last.weak_from_this().lock()) return shared;
    }
  }
  auto claim = std::make_shared<Claim>(tensor);
  Barrier* barrier = claim->barrier_ = Barrier::acquire(tensor);
  claim->place_ = barrier->claims.insert(barrier->claims.end(), claim.get());
  barrier->raise();
  return claim;
}

bool Claim::covers(const at::Tensor& tensor) {
  return unwritten_since(tensor, tensor.is_inference() ? 0 : tensor._version());
}

bool Claim::unwritten_since(const at::Tensor& tensor, uint32_t version) {
  settle();
  const Lock held = lock_barriers();
  const Barrier* barrier = Barrier::find(storage_of(tensor));
  return barrier && std::any_of(barrier->claims.begin(), barrier->claims.end(), [&](const Claim* claim) {
           return !claim->overwritten() && claim->first_version_ <= version && claim->shares_counter_with(tensor);
         });
}

void Claim::check() {
  if (!overwritten()) return;
  std::shared_ptr<Claim> superseded;  // freed after the lock
  Lock held = lock_barriers();
  const std::string late_read = late_read_;
  const bool was_held = held_;
  refused_ = true;
  // The node that saved the tensor is about to let go of this claim, but older nodes have yet to run, in this pass or
  // in another. So the barrier keeps its latest refused write for as long as the storage lives.
  auto& kept = barrier_->refused;
  if (access_ && (!kept || kept->access_->sequence < access_->sequence)) {
    if (!kept) with_refused.push_back(barrier_);
    superseded = std::exchange(kept, shared_from_this());
  }
  held.unlock();
  TORCH_CHECK(!was_held,
              "one of the variables needed for gradient computation has been modified by an inplace operation. ",
              kHeldByHook);
  TORCH_CHECK(late_read.empty(), late_read);
}

bool Claim::is_untouched(const at::Tensor& tensor) const {
  if (!is_ordinary(tensor) || counter_.current_version() != first_version_) return false;
  const Lock held = lock_barriers();
  return !access_ && &barrier_->storage() == storage_of(tensor) && barrier_->is_up();
}

void Claim::mark_refused() {
  const Lock held = lock_barriers();
  refused_ = true;
}

void Claim::note_held(const at::Tensor& tensor, uint32_t version) {
  const Lock held = lock_barriers();
  const Barrier* barrier = Barrier::find(storage_of(tensor));
  if (!barrier) return;
  for (Claim* claim : barrier->accessed) claim->held_ = claim->held_ || claim->version_ == version;
}

void Claim::sweep() {
  std::vector<std::shared_ptr<Claim>> dropped;  // freed after the lock
  const Lock held = lock_barriers();
  for (Barrier* barrier : std::exchange(with_refused, {})) {
    barrier->is_alive() ? with_refused.push_back(barrier) : dropped.push_back(std::move(barrier->refused));
  }
}

void Claim::note_access(Barrier& barrier) {
  auto& unsettled = this_thread().unsettled;
  for (auto next = barrier.claims.begin(); next != barrier.claims.end();) {
    Claim& claim = **next++;
    claim.access_ = present_access();
    claim.falls_ = barrier.falls();
    claim.held_ = has_holders(barrier);
    barrier.accessed.splice(barrier.accessed.end(), barrier.claims, claim.place_);
    count_accessed_claims(+1);
    if (unsettled.size() < kMostUnsettled) unsettled.push_back(claim.weak_from_this());
  }
}

void Claim::settle() {
  auto& unsettled = this_thread().unsettled;
  if (unsettled.empty()) return;
  for (const auto& accessed : std::exchange(unsettled, {})) {
    const auto claim = accessed.lock();
    const Lock held = lock_barriers();
    if (!claim || !claim->access_ || claim->overwritten()) continue;
    Barrier& barrier = *claim->barrier_;
    barrier.claims.splice(barrier.claims.end(), barrier.accessed, claim->place_);
    claim->access_.reset();
    claim->held_ = false;
    count_accessed_claims(-1);
    if (barrier.is_alive()) barrier.raise();
  }
}

void Claim::note_no_write(Barrier& barrier, uint32_t before, uint32_t after) {
  for (Claim* claim : barrier.claims) {
    if (claim->version_ == before && claim->counter_.current_version() == after) claim->version_ = after;
  }
}

bool Claim::any_written_since(const Barrier& barrier, uint64_t falls) {
  if (barrier.last_conflict >= falls) return true;
  for (auto each = barrier.accessed.rbegin(); each != barrier.accessed.rend() && (*each)->falls_ >= falls; ++each) {
    if ((*each)->overwritten()) return true;
  }
  return false;
}

bool Claim::shares_counter_with(const at::Tensor& tensor) const {
  return compat::same_counter(counter_, tensor.unsafeGetTensorImpl()->version_counter());
}

std::vector<Claim*> Claim::written_after(const Barrier& barrier, const Access& node) {
  std::vector<Claim*> found;
  for (auto each = barrier.accessed.rbegin(); each != barrier.accessed.rend(); ++each) {
    const Access& write = (*each)->access();
    // Sequence numbers are counted for each thread, and a write in the node's own pass is its own business.
    if (!(*each)->overwritten() || write.thread != node.thread || write.backward == node.backward) continue;
    if (write.sequence <= node.sequence) break;
    found.push_back(*each);
  }
  return found;
}

bool Claim::note_late_read(const std::string& message) {
  if (!refused_ && late_read_.empty()) late_read_ = message;
  return refused_;
}

}  // namespace safe_ops::saved
