// The write barrier: a storage's callback, which runs just before anything takes a mutable pointer to it.
#pragma once

#include <ATen/core/Tensor.h>

#include <list>
#include <memory>
#include <mutex>
#include <vector>

#include "../compat/callback.h"
#include "spin.h"

namespace safe_ops::saved {

class Claim;
class ResizeDetector;
class Watch;

using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

inline WeakTensor no_tensor() {
  return WeakTensor(at::Tensor().getIntrusivePtr());
}

struct Holder {
  WeakTensor tensor;
  bool detached;
  uint64_t sequence;  // of the next autograd node, when it was kept
};

// A thread remembers what its mutable accesses have set off until it next saves a tensor, to see whether they wrote.
// One that never saves any, such as an optimizer's, must not collect more than this.
constexpr size_t kMostUnsettled = 1024;

// One lock guards every barrier, and the state of every watch. Nothing may allocate or free a tensor or take the GIL
// under it: a thread that holds the GIL may be waiting for it, and an allocator may want the GIL. So may a new
// reference to a tensor.
class Mutex {
 public:
  void lock() { mutex_.lock(); }

  void unlock() {
    const compat::Orphans freed_afterwards = std::move(orphans);
    mutex_.unlock();
  }

  compat::Orphans orphans;

 private:
  SpinMutex mutex_;
};

using Lock = std::unique_lock<Mutex>;
Lock lock_barriers();

inline c10::StorageImpl* storage_of(const at::Tensor& tensor) {
  return tensor.storage().unsafeGetStorageImpl();
}

// The tensor that this one is a view of, or else itself.
inline const at::Tensor& root_of(const at::Tensor& tensor) {
  return tensor.is_view() ? static_cast<const at::Tensor&>(tensor._base()) : tensor;
}

// The bytes of the storages that watches and pins hold on one device, each counted once. Copies are among the others.
struct Held {
  int64_t parameters = 0, others = 0;
};
Held bytes_held(c10::Device device);
int64_t activation_bytes_held(c10::StorageImpl* storage);  // its part in the others

// What is known of one storage, for as long as anything below refers to it. Call every member with the lock held.
//
// A barrier is up from raise() until the next mutable access, at which point PyTorch removes the callback.
class Barrier {
 public:
  static Barrier* find(c10::StorageImpl* storage);
  static Barrier* acquire(const c10::Storage& storage);
  static Barrier* acquire(const at::Tensor& tensor) { return acquire(tensor.storage()); }
  void release(Lock& held);  // it may let go of the lock for a moment

  // Whether no write can have passed unseen since the barrier was raised.
  bool is_up() const;

  // False if the storage's callback is in use for something else, or this torch has none for its kind of memory.
  bool raise();

  // Removes the callback. Watches that are still armed lapse, and so does the note.
  void lower();

  // The same, from inside the callback, which PyTorch removes itself.
  void fall();

  // Call this when `armed` gains its first watch or loses its last.
  void note_armed();

  // Takes the callback away for a while, during which the barrier still counts as up. See Reading.
  void pause();
  void resume();

  bool is_alive() const { return !storage_.expired(); }

  // Whether the storage still has the memory that it had when the barrier was raised.
  bool is_unmoved() const;

  // How often it has fallen.
  uint64_t falls() const { return falls_; }

  // Null if the storage is gone. Call this one without the lock.
  c10::Storage lock_storage() const { return c10::Storage(storage_.lock()); }

  c10::StorageImpl& storage() const { return *storage_._unsafe_get_target(); }

  // Each watch and pin calls these, since it holds a reference to the storage.
  void hold(bool parameter);
  void let_go();
  int64_t owners() const;  // the references besides those

  std::vector<Watch*> armed;
  std::list<Claim*> claims, accessed;     // before and after a mutable access
  std::shared_ptr<Claim> refused;         // see Claim::check
  std::optional<uint64_t> last_conflict;  // the falls before the latest write to a claim that has since gone
  std::vector<Holder> holders;
  std::weak_ptr<void> note;    // see Seal
  std::weak_ptr<void> spared;  // see autograd::Sparing

 private:
  friend int64_t activation_bytes_held(c10::StorageImpl* storage);
  explicit Barrier(const c10::Storage& storage) : storage_(storage.getWeakStorageImpl()) {}

  void set_callback();
  void return_detector();

  c10::weak_intrusive_ptr<c10::StorageImpl> storage_;
  compat::Callback callback_;
  const void* address_ = nullptr;
  size_t size_ = 0;
  bool installed_ = false;              // the storage's callback is ours
  ResizeDetector* detector_ = nullptr;  // while it is, if the storage can be resized
  int64_t holds_ = 0, counted_ = 0;
  int64_t* total_ = nullptr;  // in which those bytes are counted
  int64_t users_ = 0, pauses_ = 0;
  uint64_t falls_ = 0;
};

}  // namespace safe_ops::saved
