#include "watch.h"

#include <cstring>

#include "../launch/devices.h"
#include "claim.h"
#include "exports.h"
#include "host.h"
#include "streams.h"
#include "thread_state.h"

namespace safe_ops::saved {
namespace {

// find() looks at this many of the newest watches, or a tensor saved at every step of a loop would make it quadratic.
constexpr size_t kRecentWatches = 8;

// A watch that has had this many needless copies keeps the next, or many writes through `.data` would each copy it.
// The gates of an RNN cause up to four.
constexpr int64_t kMostNeedlessCopies = 8;

// Unread copies of parameters are worth a warning from this many bytes.
constexpr int64_t kSizeable = 1 << 20;

// Since this was last asked for. The lock guards both.
std::atomic<int64_t> unread_bytes{0};
auto& unread_place = *new std::string;

}  // namespace

Watch::Watch(const Tensor& tensor)
    : live_(alias_of(tensor)),
      root_(root_of(tensor).getIntrusivePtr()),
      view_(tensor.is_view() ? WeakTensor(tensor.getIntrusivePtr()) : no_tensor()),
      version_(tensor._version()),
      follows_leaf_(!tensor.is_view() && tensor.is_leaf()) {
  if (has_ordinary_storage(live_)) extent_ = Extent::of(live_);
}

Watch::~Watch() {
  if (!barrier_) return;
  Lock held = lock_barriers();
  if (parameter_ && copy_ && !was_read_ && overwritten()) {
    unread_bytes += extent_.end - extent_.begin;
    unread_place = place_;
  }
  stop(held);
}

std::shared_ptr<Watch> Watch::make(const Tensor& tensor, bool parameter) {
  if (auto shared = is_ordinary(tensor) ? find(tensor) : nullptr) return shared;
  auto watch = std::make_shared<Watch>(tensor);
  watch->parameter_ = parameter;
  if (!watch->extent_.empty() && watch->extent_.fits_in(tensor.storage()) && !watch->start()) {
    watch->copy_ = on_copy(copy_views(watch->live_).front());
    watch->state_ = State::Copied;
  }
  return watch;
}

std::shared_ptr<Watch> Watch::make_exact(const Tensor& tensor, bool parameter) {
  auto watch = make(tensor, parameter);
  const Lock held = lock_barriers();
  watch->exact_ = true;
  return watch->state_ == State::Copied ? watch->copy_ : watch;
}

std::shared_ptr<Watch> Watch::make_unsaved(const Tensor& alias, WeakTensor root, WeakTensor view, bool parameter) {
  auto watch = make_exact(alias, parameter);
  const Lock held = lock_barriers();
  watch->root_.swap(root);
  watch->view_.swap(view);
  watch->unsaved_ = true;
  return watch;
}

std::shared_ptr<Watch> Watch::on_copy(const Copy& copy) {
  auto watch = std::make_shared<Watch>(copy.values);
  watch->filled_on_ = copy.stream;
  watch->start();
  return watch;
}

std::shared_ptr<Watch> Watch::find(const Tensor& tensor) {
  const Lock held = lock_barriers();
  const Barrier* barrier = Barrier::find(storage_of(tensor));
  if (!barrier || !barrier->is_up()) return nullptr;
  const auto& armed = barrier->armed;
  for (auto it = armed.rbegin(); it != armed.rbegin() + std::min(armed.size(), kRecentWatches); ++it) {
    Watch& watch = **it;
    if (watch.overwritten() || !is_same_view(watch.live_, tensor)) continue;
    // Savers can share a watch only if they have the same tensor.
    const bool same_tensor = watch.root_._unsafe_get_target() == root_of(tensor).unsafeGetTensorImpl() &&
                             watch.is_view() == tensor.is_view() && !watch.unsaved_;
    if (!same_tensor) continue;
    watch.needless_copies_ = 0;
    return watch.weak_from_this().lock();
  }
  return nullptr;
}

bool Watch::start() {
  const Lock held = lock_barriers();
  barrier_ = Barrier::acquire(live_);
  barrier_->hold(parameter_);
  state_ = State::Lapsed;
  return arm();
}

void Watch::stop(Lock& held) {
  disarm(State::Lapsed);
  barrier_->let_go();
  std::exchange(barrier_, nullptr)->release(held);
}

bool Watch::arm() {
  if (!barrier_->raise()) return false;
  slot_ = barrier_->armed.size();
  barrier_->armed.push_back(this);
  if (slot_ == 0) barrier_->note_armed();
  state_ = State::Armed;
  ++times_armed_;
  armed_at_ = barrier_->falls();
  return true;
}

void Watch::disarm(State next) {
  if (state_ != State::Armed) return;
  auto& armed = barrier_->armed;
  armed[slot_] = armed.back();
  armed[slot_]->slot_ = slot_;
  armed.pop_back();
  if (armed.empty()) barrier_->note_armed();
  state_ = next;
}

// Copying needs the allocator, so it runs without the lock. Two writers that arrive together each make a copy. Neither
// goes on to write before a copy has been handed over, so the first to be handed over is whole, and the other is
// dropped. PyTorch removes the callback after this returns, and leaves it in place if this throws.
void Watch::before_write(c10::StorageImpl* storage) {
  for (bool keeps_values = true;;) {
    std::vector<std::shared_ptr<Watch>> due, copies;  // freed after the lock
    std::vector<Tensor> views;
    std::vector<int64_t> times_armed;
    Lock held = lock_barriers();
    Barrier* barrier = Barrier::find(storage);
    if (!barrier) return;
    Claim::note_access(*barrier);
    for (Watch* watch : barrier->armed) {
      if (!keeps_values || !barrier->is_unmoved() || watch->overwritten()) continue;
      if (auto alive = watch->weak_from_this().lock()) {
        due.push_back(std::move(alive));
        times_armed.push_back(watch->times_armed_);
      }
    }
    if (due.empty()) return barrier->fall();
    held.unlock();

    const bool has_parameter = std::any_of(due.begin(), due.end(), [](const auto& w) { return w->parameter_; });
    const std::optional<std::string> place = has_parameter && host.locate_write ? host.locate_write() : "";
    keeps_values = place.has_value();
    if (!keeps_values) continue;
    for (const auto& watch : due) views.push_back(watch->live_);
    for (const Copy& copy : copy_views(views)) copies.push_back(on_copy(copy));

    held.lock();
    for (size_t i = 0; i < due.size(); ++i) {
      Watch& watch = *due[i];
      if (watch.state_ != State::Armed || watch.times_armed_ != times_armed[i]) continue;
      watch.disarm(State::Copied);
      watch.copy_ = std::move(copies[i]);
      watch.place_ = *place;
      auto& unconfirmed = this_thread().unconfirmed;
      if (unconfirmed.size() < kMostUnsettled) unconfirmed.push_back(due[i]);
    }
  }
}

void Watch::before_release(const Tensor& leaf) {
  drop_needless_copies();
  std::vector<std::shared_ptr<Watch>> savers;
  if (const Lock held = lock_barriers(); const Barrier* barrier = Barrier::find(storage_of(leaf))) {
    for (Watch* watch : barrier->armed) {
      const bool is_this = watch->root_._unsafe_get_target() == leaf.unsafeGetTensorImpl() && watch->follows_leaf_;
      if (!is_this || watch->exact_ || !is_same_view(watch->live_, leaf)) continue;
      if (auto alive = watch->weak_from_this().lock()) savers.push_back(std::move(alive));
    }
  }
  for (const auto& watch : savers) {
    Tensor swapped = leaf;  // the alias is freed after the lock
    Lock held = lock_barriers();
    if (watch->state_ != State::Armed) continue;
    watch->stop(held);
    watch->state_ = State::Released;
    std::swap(watch->live_, swapped);
    watch->extent_ = {};
  }
}

void Watch::drop_needless_copies() {
  for (const auto& copied : std::exchange(this_thread().unconfirmed, {})) {
    if (const auto watch = copied.lock()) watch->drop_needless_copy();
  }
}

// Some kernels take a mutable pointer only to read, or to write to a neighbour that has a version of its own, as an
// RNN's gates do. They are done by the time that their thread saves another tensor, and if the version has not moved by
// then, the copy can go. NumPy and DLPack are the exceptions, since they keep their pointers. NumPy shows that by
// making the storage unresizable.
void Watch::drop_needless_copy() {
  // After `.data =` the memory has passed to another owner, whose writes are not ours to follow.
  if (rebound_root().defined() || (exact_ && may_be_exported(storage_of(live_), root_, view_))) return;
  std::shared_ptr<Watch> dropped;  // freed after the lock
  const Lock held = lock_barriers();
  if (state_ != State::Copied || is_in_conflict() || ++needless_copies_ > kMostNeedlessCopies) return;
  if (!barrier_->is_unmoved() || !extent_.fits_in(live_.storage()) || !live_.storage().resizable()) return;
  const auto has_same_bytes = [&] {
    return live_.is_cpu() && live_.strides() == copy_->live_.strides() &&
           std::memcmp(live_.const_data_ptr(), copy_->live_.const_data_ptr(), extent_.end - extent_.begin) == 0;
  };
  if ((!exact_ || has_same_bytes()) && arm()) dropped = std::move(copy_);
}

Tensor Watch::rebound_root() const {
  // The common case takes no reference, since that may need the GIL.
  if (extent_.empty() || root_.expired()) return {};
  if (root_._unsafe_get_target()->unsafe_storage().unsafeGetStorageImpl() == storage_of(live_)) return {};
  return Tensor(root_.lock());
}

void Watch::retire() {
  const Lock held = lock_barriers();
  if (weak_from_this().use_count() == 1) disarm(State::Lapsed);
}

bool Watch::overwritten() const {
  return live_.unsafeGetTensorImpl()->version_counter().current_version() != version_;
}

bool Watch::is_in_conflict() const {
  return overwritten() || (barrier_ && Claim::any_written_since(*barrier_, armed_at_));
}

std::string Watch::place_of_write() const {
  const Lock held = lock_barriers();
  return place_;
}

Tensor Watch::read(bool exact) {
  Lock held = lock_barriers();
  const std::shared_ptr<Watch> copy = copy_;
  was_read_ = copy != nullptr;
  const bool changed = overwritten();
  const bool in_conflict = copy && is_in_conflict(), released = state_ == State::Released;
  const bool untouched = state_ == State::Armed && times_armed_ == 1 && barrier_->is_up();
  // Whoever refills a saved tensor's storage means backward to read it. The owner of an ingredient knows of no reader.
  const bool refilled =
      unsaved_ && !parameter_ && barrier_ && !copy && (state_ == State::Lapsed || !barrier_->is_unmoved());
  held.unlock();
  TORCH_CHECK(
      !refilled, "safe_ops: the storage of a tensor needed for gradient computation has been freed or resized (",
      live_.toString(), " ", live_.sizes(), "). A later tensor was to be rebuilt from it: pass recompute=False.");
  const bool freed = !extent_.empty() && !extent_.fits_in(live_.storage());
  // After `.data =`, the old memory or its copy still has the values of the forward pass. If they are lost, the tensor
  // is taken as it is now, as on stock: that is how offloaded weights come back.
  const Tensor rebound = rebound_root();
  if (rebound.defined() && !copy) {
    if (untouched) return live_;
    if (!is_view() && !changed && !exact_ && rebound.sizes() == live_.sizes()) return alias_of(rebound);
  }
  if (copy && (exact || in_conflict || freed || rebound.defined())) {
    Tensor values = copy->get();
    // Where the copy cannot be watched in turn, a checkpoint's replay must not get to overwrite it.
    return copy->times_armed_ > 0 || exact ? values : values.clone();
  }
  TORCH_CHECK(!freed, "safe_ops: the storage of a tensor needed for gradient computation has been freed or shrunk (",
              live_.toString(), " ", live_.sizes(), ").");
  TORCH_CHECK(!changed || live_.sym_numel() == 0,
              "one of the variables needed for gradient computation has been modified by an inplace operation, and "
              "safe_ops could not keep its values: a ",
              live_.toString(), " is at version ", live_._version(), "; expected version ", version_, " instead. ",
              extent_.empty() && !released
                  ? "Only dense CPU and GPU tensors can be protected; sparse tensors and subclasses cannot."
                  : "It was written through a pointer taken before it was saved, or its storage was resized or "
                    "replaced.",
              " Clone it before the write.");
  if (filled_on_) wait_for(*filled_on_, live_);
  return released ? alias_of(live_) : live_;
}

Tensor alias_of(const Tensor& tensor) {
  if (!is_ordinary(tensor)) return tensor.tensor_data();
  const c10::impl::ExcludeDispatchKeyGuard no_modes(c10::python_ks);
  return tensor.tensor_data();
}

bool is_same_view(const Tensor& a, const Tensor& b) {
  return a.is_alias_of(b) && a.dtype() == b.dtype() && a.key_set() == b.key_set() && a.sizes() == b.sizes() &&
         a.strides() == b.strides() && a.storage_offset() == b.storage_offset();
}

std::optional<std::string> take_unread_copies() {
  if (unread_bytes.load(std::memory_order_relaxed) == 0) return std::nullopt;
  const Lock held = lock_barriers();
  return unread_bytes.exchange(0) >= kSizeable ? std::optional(unread_place) : std::nullopt;
}

int64_t owners_of(c10::StorageImpl* storage) {
  const Lock held = lock_barriers();
  const Barrier* barrier = Barrier::find(storage);
  return barrier ? barrier->owners() : compat::native_references(storage);
}

void note_no_write(c10::StorageImpl* storage, uint32_t before, uint32_t after) {
  const Lock held = lock_barriers();
  Barrier* barrier = Barrier::find(storage);
  if (!barrier) return;
  Claim::note_no_write(*barrier, before, after);
  if (!barrier->is_up()) return;
  for (Watch* watch : barrier->armed) {
    // Tensors that share a storage need not share a version counter.
    if (watch->version_ == before && watch->live_._version() == after) watch->version_ = after;
  }
}

void expect_write(const Tensor& tensor) {
  auto& unconfirmed = this_thread().unconfirmed;
  const size_t earlier = unconfirmed.size();
  give_up_barrier(tensor);
  const auto is_exact = [](const std::weak_ptr<Watch>& copied) {
    const auto watch = copied.lock();
    return watch && watch->exact_;
  };
  unconfirmed.erase(std::remove_if(unconfirmed.begin() + earlier, unconfirmed.end(), is_exact), unconfirmed.end());
}

void forget_access(const Tensor& tensor) {
  for (const auto& copied : std::vector(this_thread().unconfirmed)) {
    const auto watch = copied.lock();
    if (!watch || !watch->live_.is_alias_of(tensor)) continue;
    const int64_t times_armed = watch->times_armed_;
    watch->drop_needless_copy();
    const Lock held = lock_barriers();
    watch->times_armed_ = times_armed;
  }
}

void give_up_barrier(const Tensor& tensor) {
  Lock held = lock_barriers();
  Barrier* barrier = Barrier::find(storage_of(tensor));
  if (!barrier) return;
  const bool is_up = barrier->is_up();
  if (!is_up) barrier->lower();
  held.unlock();
  if (!compat::Callback::kAlwaysCalls) {
    Watch::before_write(storage_of(tensor));
  } else if (is_up) {
    storage_of(tensor)->mutable_data();  // runs the callback, and then removes it
  }
}

}  // namespace safe_ops::saved
