// Watched tensors: kept by reference, and copied just before their storage is first written.
#pragma once

#include <string>

#include "barrier.h"
#include "copy.h"

namespace safe_ops::saved {

class Watch final : public std::enable_shared_from_this<Watch> {
 public:
  // Armed leads to Copied at a mutable access, and back again if that access turns out to have written nothing.
  enum class State {
    Unwatchable,  // it has no ordinary memory, so the version check is all that protects it
    Armed,        // the barrier is up, and will copy it before a write
    Copied,       // it has a copy of its values
    Lapsed,       // it has neither barrier nor copy: it was retired, or its storage was resized
    Released,     // it holds the leaf that was saved, wherever `.data =` binds that
  };

  // Those who save one view at one version share a watch, as an RNN's steps do for its weights.
  // Where no barrier can be raised, the tensor is copied now. For a `parameter`, the place of the write is noted too.
  static std::shared_ptr<Watch> make(const Tensor& tensor, bool parameter = false);

  // The same, for a holder that will call get() alone, and so need not keep both the tensor and an early copy.
  static std::shared_ptr<Watch> make_exact(const Tensor& tensor, bool parameter = false);

  // The same, for a recipe's ingredient, which stock may not have saved. `alias` is of `root`, or of that `view` of it.
  static std::shared_ptr<Watch> make_unsaved(const Tensor& alias, WeakTensor root, WeakTensor view, bool parameter);

  // Call when a node saves a tensor. This thread's earlier mutable accesses are over by then, and have moved the
  // version if they wrote.
  static void drop_needless_copies();

  // The barrier's callback, which makes the armed watches of a storage copy. Call it without the lock.
  static void before_write(c10::StorageImpl* storage);

  // Call when `.data =` is about to leave a leaf with nothing that backward could read in its place, as sharding and
  // offloading do between a weight's uses. Those who saved it then follow it, as on stock, and its memory can go.
  static void before_release(const Tensor& leaf);

  // For a holder that has an alias of its own, which `.data =` does not reach.
  void never_release() { follows_leaf_ = false; }

  explicit Watch(const Tensor& tensor);
  ~Watch();

  // The values that the tensor had when it was saved.
  Tensor get() { return read(/*exact=*/true); }

  // As get(), but a write that bumps no version (.data, NumPy) shows through, as it does in stock PyTorch.
  Tensor follow() { return read(/*exact=*/false); }

  // For a tensor that we have computed, on a stream that its readers know nothing of. Call it before it is read.
  void note_filled_on(std::optional<c10::Stream> stream) { filled_on_ = stream; }

  // Stops guarding against writes, once the only reader has had the values. Some backward kernels take a
  // mutable pointer to what they were given.
  void retire();

  bool overwritten() const;
  uint32_t version() const { return version_; }
  std::string place_of_write() const;

 private:
  friend class Barrier;
  friend void expect_write(const Tensor&);
  friend void forget_access(const Tensor&);
  friend void note_no_write(c10::StorageImpl*, uint32_t, uint32_t);

  // Joins the storage's barrier, and says whether the watch is armed.
  bool start();
  static std::shared_ptr<Watch> on_copy(const Copy& copy);
  static std::shared_ptr<Watch> find(const Tensor& tensor);  // one that guards this very tensor at its present values
  void drop_needless_copy();
  bool is_view() const { return view_._unsafe_get_target() != c10::UndefinedTensorImpl::singleton(); }
  Tensor rebound_root() const;
  Tensor read(bool exact);

  // Whether a write that stock would refuse has reached its memory, through this tensor or one with another version
  // counter. Call it with the lock held.
  bool is_in_conflict() const;

  // The changes of state. Call them with the lock held.
  bool arm();
  void disarm(State next);
  void stop(Lock& held);  // undoes start()

  Tensor live_;      // shares the saved tensor's storage and version counter, but not its history
  WeakTensor root_;  // which `.data =` may bind to other memory
  WeakTensor view_;  // the tensor itself, unless that is the root
  uint32_t version_;
  Extent extent_;
  std::atomic<bool> follows_leaf_;  // stock's saver would hold the tensor itself
  bool parameter_ = false;
  bool unsaved_ = false;
  bool was_read_ = false;  // since it was copied
  bool exact_ = false;     // something calls get()

  State state_ = State::Unwatchable;
  Barrier* barrier_ = nullptr;  // unless Unwatchable or Released
  size_t slot_ = 0;             // while Armed, its place in the barrier's list
  int64_t times_armed_ = 0;
  uint64_t armed_at_ = 0;        // the barrier's falls
  int64_t needless_copies_ = 0;  // since it was last saved
  std::shared_ptr<Watch> copy_;  // while Copied; watched in turn, because backward may hand it to code that writes
  std::string place_;            // while Copied, where a parameter was written
  std::optional<c10::Stream> filled_on_;
};

// A tensor with the same storage, geometry and version counter, and no history.
Tensor alias_of(const Tensor& tensor);

// Whether two tensors read the same memory in the same way.
bool is_same_view(const Tensor& a, const Tensor& b);

// How many references to a storage there are, besides those of watches and pins.
int64_t owners_of(c10::StorageImpl* storage);

// The place of a write that has made sizeable copies of parameters which nothing has read. Each is given once.
std::optional<std::string> take_unread_copies();

// Tells a storage's watches that the step from version `before` to `after` wrote no data.
void note_no_write(c10::StorageImpl* storage, uint32_t before, uint32_t after);

// Announces a write that another stream or thread will make at some later time. Until then a copy would look needless.
void expect_write(const Tensor& tensor);

// Takes back this thread's last mutable access to a tensor that is about to move to other memory with its values.
void forget_access(const Tensor& tensor);

// Makes a storage's watches copy now, and frees its callback for another use.
void give_up_barrier(const Tensor& tensor);

// Every operator calls this just before it writes. Older versions' own way to the callback is missing for some memory,
// forbidden inside a parallel loop, and unsafe for two threads at once, so it is left to raw pointers.
inline void announce_write(const Tensor& tensor) {
  if (!compat::Callback::kAlwaysCalls) give_up_barrier(tensor);
}

}  // namespace safe_ops::saved
