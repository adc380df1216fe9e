// Claims: knowing which writes stock PyTorch would have refused.
//
// The guard keeps the old values for whatever autograd saved. Other code may hold the tensor too, and rely on stock's
// error to tell it of a write. So wherever stock would have checked a version, we leave a claim. It holds no memory.
#pragma once

#include <list>
#include <optional>
#include <string>

#include "barrier.h"

namespace safe_ops::saved {

class Claim : public std::enable_shared_from_this<Claim> {
 public:
  // When a storage was first accessed after the claim, in the terms of autograd's nodes.
  struct Access {
    uint64_t sequence;  // the nodes with lower numbers were recorded before it
    uint64_t thread;
    int backward;  // the backward pass that was running, or -1
  };

  // All who claim one version of a tensor share one claim. It is null for a tensor that is not ordinary.
  static std::shared_ptr<Claim> on(const at::Tensor& tensor);

  // Whether stock would refuse a write to this tensor now.
  static bool covers(const at::Tensor& tensor);

  // Whether a claim proves that only changes of shape have moved a tensor's version since `version`.
  static bool unwritten_since(const at::Tensor& tensor, uint32_t version);

  explicit Claim(const at::Tensor& tensor);
  ~Claim();

  // Call in backward, where stock would check the version. It raises if someone was harmed by a write.
  void check();

  // Whether a tensor is still on the claimed storage, and nothing has taken a mutable pointer to that.
  bool is_untouched(const at::Tensor& tensor) const;

  // For a write that stock would refuse at once, whatever backward does.
  void mark_refused();

  // Tells the claims on an earlier version of a tensor that a hook held it while it was written.
  static void note_held(const at::Tensor& tensor, uint32_t version);

  // Lets go of the refused claims that only their barrier holds, where the storage is gone.
  static void sweep();

  // Forgets this thread's recent accesses that turned out to write nothing.
  static void settle();

  // Call the rest with the lock held.
  static void note_access(Barrier& barrier);
  static void note_no_write(Barrier& barrier, uint32_t before, uint32_t after);

  // Whether a write that stock would refuse has come since the barrier had fallen that often.
  static bool any_written_since(const Barrier& barrier, uint64_t falls);

  // The claims whose write came after a node was recorded, the latest first.
  static std::vector<Claim*> written_after(const Barrier& barrier, const Access& node);
  const Access& access() const { return *access_; }
  bool shares_counter_with(const at::Tensor& tensor) const;

  // Notes the error for a reader that got the new values. Returns true if it is due now, and not at check().
  bool note_late_read(const std::string& message);

 private:
  bool overwritten() const { return counter_.current_version() != version_; }

  c10::VariableVersion counter_;
  uint32_t version_, first_version_;
  Barrier* barrier_ = nullptr;
  std::list<Claim*>::iterator place_;  // in the barrier's `accessed` if there is an access, and else in its `claims`
  std::optional<Access> access_;
  uint64_t falls_ = 0;    // of the barrier, before the access
  bool held_ = false;     // a hook still held the tensor at the access
  bool refused_ = false;  // stock would have raised by now
  std::string late_read_;
};

}  // namespace safe_ops::saved
