// A storage's one-shot callback, which runs before its first mutable access.
#pragma once

#include <c10/core/StorageImpl.h>
#include <c10/core/impl/COW.h>

#include <vector>

#include "version.h"

namespace safe_ops::compat {

// Memory that has lost its owner, to be freed once the caller has let go of its lock.
using Orphans = std::vector<c10::DataPtr>;

#if SAFE_OPS_TORCH_AT_LEAST(2, 13)

// One lock must be held round every call of every instance.
class Callback {
 public:
  using Function = void (*)(c10::StorageImpl*);

  // If not, it calls only where set() was told that it must. Otherwise a mutable access merely unsets it.
  static constexpr bool kAlwaysCalls = true;

  static bool can_be_set(c10::StorageImpl& storage) { return !storage.has_materializer(); }
  static bool hears_of_raw_pointers(c10::StorageImpl&) { return true; }
  bool is_set(c10::StorageImpl& storage) const { return storage.has_materializer(); }

  // Where it must call, the caller keeps the storage alive until it is cleared.
  void set(c10::StorageImpl& storage, Function function, bool /*must_call*/, Orphans&) {
    storage.set_materializer(function);
  }

  // Copy-on-write uses the same callback, and may have taken it over.
  void clear(c10::StorageImpl& storage, Orphans&) {
    if (!c10::impl::cow::is_cow_data_ptr(storage._mutable_data_ptr_no_checks())) storage.clear_materializer();
  }
};

#else

// These versions call back only to copy a copy-on-write storage, so the storage is dressed as one. See callback.cpp.
// No other thread may be freeing a storage while it is cleared.
class Callback {
 public:
  using Function = void (*)(c10::StorageImpl*);
  static constexpr bool kAlwaysCalls = false;

  static bool can_be_set(c10::StorageImpl& storage);
  static bool hears_of_raw_pointers(c10::StorageImpl& storage);  // this one needs no lock
  bool is_set(c10::StorageImpl& storage) const;
  void set(c10::StorageImpl& storage, Function function, bool must_call, Orphans& orphans);
  void clear(c10::StorageImpl& storage, Orphans& orphans);

 private:
  class Trap;
  void* context_ = nullptr;
  Trap* trap_ = nullptr;
  bool is_bare_ = false;  // the storage is as it was, and only announced writes are heard of
};

#endif

}  // namespace safe_ops::compat
