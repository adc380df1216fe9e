// The callback before torch 2.13.
//
// A mutable access to a copy-on-write storage gives up one reference to the shared context. With the last reference,
// the storage simply takes the memory back. That serves where nobody needs a call, and it lets the memory go with the
// storage. With references to spare, it asks its allocator for a copy. So where a call is needed, the allocator is a
// trap, which makes the call and answers with the memory that the storage had all along.
#include "callback.h"

#if !SAFE_OPS_TORCH_AT_LEAST(2, 13)

#include <c10/core/impl/COWDeleter.h>

#include <array>
#include <deque>
#include <unordered_map>

namespace safe_ops::compat {
namespace {

namespace cow = c10::impl::cow;
using Context = cow::COWDeleterContext;

struct References {};
using ReferencesPointer = std::atomic<int64_t> Context::*;
ReferencesPointer member(References);
template struct Expose<References, ReferencesPointer, &Context::refcount_>;

// However many threads write at once, none gives up the last.
constexpr int64_t kAmpleReferences = 1 << 30;

// Each time a trap is laid, the latest ones are searched for orphans, since FSDP frees a layer's weights just after it
// has saved them, and a few of the others in turn.
constexpr size_t kLatestSearched = 128, kOthersSearched = 8;

// Shared, pinned and borrowed memory have contexts of their own, by which PyTorch knows them.
bool can_be_dressed(c10::StorageImpl& storage) {
  const c10::DataPtr& data = storage._mutable_data_ptr_no_checks();
  const bool is_simple = data && data.get() == data.get_context() && storage.allocator();
  return is_simple && (data.device().is_cpu() || data.device().is_cuda());
}

// Swaps what owns the storage's memory, and does not run the old deleter.
void change_owner(c10::StorageImpl& storage, void* context, c10::DeleterFnPtr deleter) {
  c10::DataPtr& data = storage._mutable_data_ptr_no_checks();
  c10::DataPtr changed(data.mutable_get(), context, deleter, data.device());
  data.release_context();
  storage.set_data_ptr_noswap(std::move(changed));
}

}  // namespace

// They are never freed, because a storage may hand its allocator on to another, and one serves one allocator for good.
class Callback::Trap final : public c10::Allocator {
 public:
  static Trap* lay(c10::StorageImpl& storage, Function function, Orphans& orphans) {
    static auto& all = *new std::deque<Trap>;
    static std::array<Trap*, kLatestSearched> latest = {};
    static size_t laid = 0, searched = 0;
    for (size_t i = 0; i < std::min(laid, kLatestSearched); ++i) latest[i]->free_orphan(orphans);
    for (size_t i = 0; i < std::min(all.size(), kOthersSearched); ++i)
      all[++searched % all.size()].free_orphan(orphans);

    std::deque<Trap*>& spare = spares(storage.allocator());
    if (spare.empty()) spare.push_back(&all.emplace_back(storage.allocator()));
    Trap* trap = latest[laid++ % kLatestSearched] = spare.front();
    spare.pop_front();
    const c10::DataPtr& data = storage._mutable_data_ptr_no_checks();
    trap->catch_ = {&storage, function, data.get(), data.get_deleter(), data.device()};
    storage.set_allocator(trap);
    change_owner(storage, trap->context, &cow::cow_deleter);
    return trap;
  }

  explicit Trap(c10::Allocator* inner) : inner_(inner) { references() = kAmpleReferences; }

  void lift(c10::StorageImpl& storage, Orphans& orphans) {
    free_orphan(orphans);
    if (is_on(storage)) change_owner(storage, catch_.memory, catch_.deleter);
    if (storage.allocator() == this) storage.set_allocator(inner_);
    if (references() < kAmpleReferences) return;  // another thread is on its way to allocate()
    catch_ = {};
    spares(inner_).push_back(this);
  }

  // A resize comes here too, but with no reference given up. PyTorch does not run the deleter of what the answer
  // replaces, so the answer owns the memory even if the trap has been lifted meanwhile.
  c10::DataPtr allocate(size_t bytes) override {
    const Catch caught = catch_;
    if (references() == kAmpleReferences || !caught.storage || caught.storage->data() != caught.memory) {
      return inner_->allocate(bytes);
    }
    ++references();
    caught.function(caught.storage);
    return {caught.memory, caught.memory, caught.deleter, caught.device};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    if (to != from) inner_->copy_data(to, from, bytes);
  }

  bool is_simple_data_ptr(const c10::DataPtr& data) const override { return inner_->is_simple_data_ptr(data); }
  c10::DeleterFnPtr raw_deleter() const override { return inner_->raw_deleter(); }

  Context* const context = new Context({nullptr, [](void*) {}});

 private:
  struct Catch {
    c10::StorageImpl* storage = nullptr;
    Function function = nullptr;
    void* memory = nullptr;
    c10::DeleterFnPtr deleter = nullptr;
    c10::Device device = c10::kCPU;
  };

  static std::deque<Trap*>& spares(c10::Allocator* inner) {
    static auto& by_allocator = *new std::unordered_map<c10::Allocator*, std::deque<Trap*>>;
    return by_allocator[inner];
  }

  std::atomic<int64_t>& references() const { return context->*member(References()); }
  bool is_on(c10::StorageImpl& storage) const { return storage._mutable_data_ptr_no_checks().get_context() == context; }

  // A resize drops the storage's reference, and nothing tells the trap, which is left with the old memory.
  void free_orphan(Orphans& orphans) {
    if (references() == kAmpleReferences || !catch_.storage || catch_.storage->data() == catch_.memory) return;
    orphans.emplace_back(catch_.memory, catch_.memory, catch_.deleter, catch_.device);
    catch_ = {};
    ++references();
  }

  c10::Allocator* const inner_;
  Catch catch_;
};

bool Callback::can_be_set(c10::StorageImpl& storage) {
  return !cow::is_cow_data_ptr(storage._mutable_data_ptr_no_checks());
}

bool Callback::hears_of_raw_pointers(c10::StorageImpl& storage) {
  return can_be_dressed(storage) || !can_be_set(storage);
}

bool Callback::is_set(c10::StorageImpl& storage) const {
  return is_bare_ ||
         (context_ && storage._mutable_data_ptr_no_checks().cast_context<Context>(&cow::cow_deleter) == context_);
}

void Callback::set(c10::StorageImpl& storage, Function function, bool must_call, Orphans& orphans) {
  clear(storage, orphans);
  if (!can_be_dressed(storage)) {
    is_bare_ = true;
  } else if (must_call) {
    trap_ = Trap::lay(storage, function, orphans);
    context_ = trap_->context;
  } else {
    const c10::DataPtr& data = storage._mutable_data_ptr_no_checks();
    context_ = new Context({data.get_context(), data.get_deleter()});
    change_owner(storage, context_, &cow::cow_deleter);
  }
}

void Callback::clear(c10::StorageImpl& storage, Orphans& orphans) {
  if (trap_) {
    trap_->lift(storage, orphans);
  } else if (auto* context = static_cast<Context*>(context_);
             context && is_set(storage) && context->*member(References()) == 1) {
    auto memory = std::get<Context::LastReference>(context->decrement_refcount());
    change_owner(storage, memory.get(), memory.get_deleter());
    memory.release();
  }
  *this = {};
}

}  // namespace safe_ops::compat

#endif
