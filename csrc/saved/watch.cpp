#include "watch.h"

#include <ATen/ops/from_blob.h>
#include <ATen/record_function.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/COW.h>

#include <cstring>
#include <mutex>
#include <unordered_map>

#include "../compat.h"
#include "../launch/layout.h"

namespace safe_ops::saved {

using compat::Materializer;

std::optional<std::string> (*locate_write)() = nullptr;

namespace {

// Guards every Cell and the mutable part of every Watch. A second writer waits here until the first has
// copied. Nothing that can take the GIL may run under it.
using Lock = std::unique_lock<std::recursive_mutex>;

Lock lock() {
  static auto* mutex = new std::recursive_mutex;
  return Lock(*mutex);
}

c10::StorageImpl* storage_of(const Tensor& tensor) {
  return tensor.storage().unsafeGetStorageImpl();
}

// Lazy conjugation and negation change how bytes are read, not where they lie.
bool has_ordinary_storage(const Tensor& tensor) {
  if (!tensor.is_conj() && !tensor.is_neg()) return is_plain(tensor);
  return tensor.layout() == at::kStrided && (tensor.is_cpu() || tensor.is_cuda()) &&
         !tensor.key_set().has_any(c10::python_ks | c10::functorch_transforms_ks);
}

std::atomic<int64_t> copied{0};

// The watches that this thread's mutable accesses have made copy, since it last saved a tensor.
thread_local std::vector<std::weak_ptr<Watch>> unconfirmed;

// Copying runs in the middle of someone else's operator, so it must go straight to the device's kernel.
struct Direct {
  c10::InferenceMode ordinary{false};
  c10::impl::ForceDispatchKeyGuard keys{c10::default_included_set, c10::default_excluded_set};
  at::DisableRecordFunctionGuard unrecorded;
};

char* byte_at(const c10::StorageImpl& storage, int64_t index) {
  return static_cast<char*>(const_cast<void*>(storage.data())) + index;
}

Tensor copy_bytes(const c10::StorageImpl& storage, int64_t begin, int64_t end) {
  const Direct direct;
  copied += end - begin;
  Tensor copy = empty_vector(end - begin, at::kByte, storage.device());
  return copy.copy_(at::from_blob(byte_at(storage, begin), {end - begin}, copy.options()));
}

}  // namespace

// Resizing a storage swaps its memory without calling back, and one that is freed and then refilled often gets its
// old address again. It has to allocate in between, so a watched storage's allocator is wrapped in this.
class Tripwire final : public c10::Allocator {
 public:
  // They are never freed, because a storage may hand its allocator on to another.
  static c10::Allocator* around(c10::Allocator* inner) {
    static auto* made = new std::unordered_map<c10::Allocator*, Tripwire>;
    return dynamic_cast<Tripwire*>(inner) ? inner : &made->try_emplace(inner, inner).first->second;
  }

  static c10::Allocator* inside(c10::Allocator* allocator) {
    const auto* tripwire = dynamic_cast<Tripwire*>(allocator);
    return tripwire ? tripwire->inner_ : allocator;
  }

  explicit Tripwire(c10::Allocator* inner) : inner_(inner) {}
  c10::DataPtr allocate(size_t bytes) override;
  bool is_simple_data_ptr(const c10::DataPtr& data) const override { return inner_->is_simple_data_ptr(data); }
  c10::DeleterFnPtr raw_deleter() const override { return inner_->raw_deleter(); }
  void copy_data(void* to, const void* from, size_t bytes) const override { inner_->copy_data(to, from, bytes); }

 private:
  c10::Allocator* inner_;
};

// What is known of one storage, for as long as a Watch or a Seal refers to it.
struct Cell {
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  const void* address = nullptr;
  size_t size = 0;
  bool installed = false;  // the storage's callback is ours
  int64_t watches = 0, seals = 0;
  std::vector<Watch*> armed = {};
  std::weak_ptr<void> note = {};

  static std::unordered_map<c10::StorageImpl*, Cell>& all() {
    static auto* cells = new std::unordered_map<c10::StorageImpl*, Cell>;
    return *cells;
  }

  static Cell* find(c10::StorageImpl* key) {
    const auto found = all().find(key);
    return found == all().end() ? nullptr : &found->second;
  }

  static Cell* open(const Tensor& tensor) {
    if (Cell* cell = find(storage_of(tensor))) return cell;
    return &all().emplace(storage_of(tensor), Cell{tensor.storage().getWeakStorageImpl()}).first->second;
  }

  c10::StorageImpl& target() const { return *storage._unsafe_get_target(); }

  bool unmoved() const { return target()._mutable_data_ptr_no_checks().get() == address && target().nbytes() == size; }

  // No write can have passed unseen since the callback was installed.
  bool alert() const { return installed && Materializer::taken(target()) && unmoved(); }

  bool install() {
    if (alert()) return true;
    uninstall();
    if (Materializer::taken(target())) return false;
    Materializer::set(target(), &before_write);
    if (target().resizable()) target().set_allocator(Tripwire::around(target().allocator()));
    address = target().data(), size = target().nbytes();
    return installed = true;
  }

  void uninstall() {
    // Copy-on-write shares the slot, and may have taken it over.
    if (installed && !c10::impl::cow::is_cow_data_ptr(target()._mutable_data_ptr_no_checks())) {
      Materializer::clear(target());
    }
    disarm();
  }

  void disarm() {
    for (Watch* watch : armed) watch->slot_ = -1;
    armed.clear();
    note.reset();
    if (installed) target().set_allocator(Tripwire::inside(target().allocator()));
    installed = false;
  }

  void close_if_unused() {
    if (watches || seals) return;
    uninstall();
    all().erase(&target());
  }

  void excuse(uint32_t before, uint32_t after) const {
    for (Watch* watch : armed) {
      // Tensors that share a storage need not share a version counter.
      if (watch->version_ == before && watch->live_._version() == after) watch->version_ = after;
    }
  }

  // One copy for each run of overlapping views, so that views keep their strides and share their bytes. Views that
  // are mostly gaps, such as a column, are copied on their own.
  void copy_out(const std::string& place) {
    std::vector<Watch*> due;
    for (Watch* watch : armed) {
      if (!watch->overwritten() && !watch->copy_) due.push_back(watch);
    }
    std::sort(due.begin(), due.end(), [](Watch* a, Watch* b) { return a->begin_ < b->begin_; });
    for (size_t first = 0, last = 0; first < due.size(); first = last) {
      const int64_t begin = due[first]->begin_ / 16 * 16;  // a boundary of every dtype
      int64_t end = due[first]->end_, wanted = 0;
      for (; last < due.size() && due[last]->begin_ < end; ++last) {
        end = std::max(end, due[last]->end_);
        wanted += due[last]->live_.nbytes();
      }
      const Tensor bytes = 2 * wanted < end - due[first]->begin_ ? Tensor() : copy_bytes(target(), begin, end);
      for (size_t i = first; i < last; ++i) {
        if (bytes.defined()) {
          due[i]->adopt(bytes, due[i]->live_.strides(), due[i]->begin_ - begin);
        } else {
          due[i]->copy_elements();
        }
        due[i]->place_ = place;
        if (unconfirmed.size() < 1024) unconfirmed.push_back(due[i]->weak_from_this());
      }
    }
  }

  // PyTorch clears the callback after this returns, and leaves it in place if this throws.
  static void before_write(c10::StorageImpl* key) {
    Lock held = lock();
    Cell* cell = find(key);
    std::optional<std::string> place = "";
    const auto is_parameter = [](Watch* watch) { return watch->parameter_; };
    if (cell && locate_write && std::any_of(cell->armed.begin(), cell->armed.end(), is_parameter)) {
      held.unlock();
      place = locate_write();
      held.lock();
      cell = find(key);
    }
    if (!cell) return;
    if (place && cell->unmoved()) cell->copy_out(*place);
    cell->disarm();
  }
};

c10::DataPtr Tripwire::allocate(size_t bytes) {
  {
    const Lock held = lock();
    for (auto& [storage, cell] : Cell::all()) {
      if (cell.installed && !cell.unmoved()) cell.uninstall();
    }
  }
  return inner_->allocate(bytes);
}

Tensor alias_of(const Tensor& tensor) {
  if (!is_plain(tensor)) return tensor.tensor_data();
  const c10::impl::ExcludeDispatchKeyGuard no_modes(c10::python_ks);
  return tensor.tensor_data();
}

Watch::Watch(const Tensor& tensor) : live_(alias_of(tensor)), version_(tensor._version()) {
  if (!has_ordinary_storage(live_) || live_.numel() == 0) return;
  int64_t last = 0;
  for (int64_t d = 0; d < live_.dim(); ++d) last += (live_.size(d) - 1) * live_.stride(d);
  begin_ = live_.storage_offset() * live_.element_size();
  end_ = begin_ + (last + 1) * live_.element_size();
}

std::shared_ptr<Watch> Watch::make(const Tensor& tensor, bool parameter) {
  for (const auto& copied : std::exchange(unconfirmed, {})) {
    if (const auto watch = copied.lock()) watch->drop_needless_copy();
  }
  auto watch = std::make_shared<Watch>(tensor);
  watch->parameter_ = parameter;
  if (watch->end_ && size_t(watch->end_) <= tensor.storage().nbytes() && !watch->arm()) watch->copy_now();
  return watch;
}

std::shared_ptr<Watch> Watch::make_exact(const Tensor& tensor) {
  auto watch = make(tensor);
  const Lock held = lock();
  watch->exact_ = true;
  return watch->copy_ ? watch->copy_ : watch;
}

std::shared_ptr<Watch> Watch::find(const Tensor& tensor) {
  std::weak_ptr<Watch> found;
  if (const Lock held = lock(); const Cell* cell = Cell::find(storage_of(tensor))) {
    // Only the newest few, or a tensor saved at every step of a loop would make this quadratic.
    const size_t count = cell->alert() ? std::min<size_t>(cell->armed.size(), 8) : 0;
    for (auto it = cell->armed.end() - count; it != cell->armed.end(); ++it) {
      const Tensor& seen = (*it)->live_;
      if (!(*it)->overwritten() && seen.dtype() == tensor.dtype() && seen.key_set() == tensor.key_set() &&
          seen.sizes() == tensor.sizes() && seen.strides() == tensor.strides() &&
          seen.storage_offset() == tensor.storage_offset()) {
        found = (*it)->weak_from_this();
        (*it)->exact_ = true;
      }
    }
  }
  return found.lock();
}

Watch::~Watch() {
  if (!cell_) return;
  const Lock held = lock();
  unlist();
  --cell_->watches;
  cell_->close_if_unused();
}

bool Watch::arm() {
  const Lock held = lock();
  cell_ = Cell::open(live_);
  ++cell_->watches;
  return enlist();
}

bool Watch::enlist() {
  if (!cell_->install()) return false;
  slot_ = int64_t(cell_->armed.size());
  cell_->armed.push_back(this);
  return true;
}

void Watch::unlist() {
  if (slot_ < 0) return;
  cell_->armed[slot_] = cell_->armed.back();
  cell_->armed[slot_]->slot_ = slot_;
  cell_->armed.pop_back();
  slot_ = -1;
}

void Watch::retire() {
  const Lock held = lock();
  if (!exact_) unlist();
}

int Watch::cost() const {
  return live_.storage().resizable() ? 1 : kMaxStages;
}

// Some kernels take a mutable pointer only to read, or to write to a neighbour with a version of its own, as an
// RNN's gates do. By the time their thread saves another tensor they are done. NumPy, which makes a storage
// unresizable, keeps its pointer.
void Watch::drop_needless_copy() {
  std::shared_ptr<Watch> dropped;  // freed after the lock
  const Lock held = lock();
  if (!copy_ || overwritten() || !cell_->unmoved() || size_t(end_) > cell_->size || !cell_->target().resizable())
    return;
  const auto same_bytes = [&] {
    return live_.is_cpu() && live_.strides() == copy_->live_.strides() &&
           std::memcmp(live_.const_data_ptr(), copy_->live_.const_data_ptr(), end_ - begin_) == 0;
  };
  if ((!exact_ || same_bytes()) && enlist()) dropped = std::move(copy_);
}

void Watch::copy_now() {
  adopt(copy_bytes(*storage_of(live_), begin_, end_), live_.strides(), 0);
}

void Watch::copy_elements() {
  const Direct direct;
  const Tensor copy = Layout::like(live_).empty();
  copied += copy.nbytes();
  copy.copy_(at::from_blob(byte_at(*storage_of(live_), begin_), live_.sizes(), live_.strides(), copy.options()));
  adopt(copy, copy.strides(), 0);
}

void Watch::adopt(const Tensor& memory, c10::IntArrayRef strides, int64_t first_byte) {
  const Direct direct;
  const Tensor view = at::detail::make_tensor<c10::TensorImpl>(c10::TensorImpl::VIEW, c10::Storage(memory.storage()),
                                                               live_.key_set(), live_.dtype());
  c10::TensorImpl* impl = view.unsafeGetTensorImpl();
  impl->set_sizes_and_strides(live_.sizes(), strides, first_byte / live_.element_size());
  impl->set_version_counter(memory.unsafeGetTensorImpl()->version_counter());
  auto copy = std::make_shared<Watch>(view);
  copy->arm();
  if (!memory.is_cpu()) {
    copied_ = std::make_shared<c10::Event>(memory.device().type());
    copied_->record(c10::impl::VirtualGuardImpl(memory.device().type()).getStream(memory.device()));
  }
  copy_ = std::move(copy);
}

bool Watch::overwritten() const {
  return live_.unsafeGetTensorImpl()->version_counter().current_version() != version_;
}

std::string Watch::place_of_write() const {
  const Lock held = lock();
  return place_;
}

Tensor Watch::resolve(bool prefer_copy) {
  Lock held = lock();
  const std::shared_ptr<Watch> copy = copy_;
  const bool changed = overwritten();
  held.unlock();
  const bool freed = end_ && size_t(end_) > live_.storage().nbytes();
  if (copy && (prefer_copy || changed || freed)) {
    Tensor values = copy->get();
    if (copied_) {  // the copy was queued on the writer's stream, which need not be this one
      const c10::impl::VirtualGuardImpl device(values.device().type());
      const c10::Stream stream = device.getStream(values.device());
      copied_->block(stream);
      device.recordDataPtrOnStream(values.storage().data_ptr(), stream);
    }
    // Where the copy cannot be watched in turn, a checkpoint's replay must not get to overwrite it.
    return Materializer::kAvailable || prefer_copy ? values : values.clone();
  }
  TORCH_CHECK(!freed, "safe_ops: the storage of a tensor needed for gradient computation has been freed or shrunk (",
              live_.toString(), " ", live_.sizes(), ").");
  TORCH_CHECK(!changed || live_.sym_numel() == 0,
              "one of the variables needed for gradient computation has been modified by an inplace operation, and "
              "safe_ops could not keep its values: a ",
              live_.toString(), " is at version ", live_._version(), "; expected version ", version_, " instead. ",
              end_ ? "It was written through a pointer taken before it was saved, or its storage was resized or "
                     "replaced, or the operation wrote nothing."
                   : "Only dense CPU and CUDA tensors can be protected; sparse tensors and subclasses cannot.",
              " Clone it before the write.");
  return live_;
}

Seal::Seal(const Tensor& tensor, std::weak_ptr<void> note) {
  const Lock held = lock();
  cell_ = Cell::open(tensor);
  ++cell_->seals;
  if (cell_->install()) cell_->note = std::move(note);
}

Seal::~Seal() {
  const Lock held = lock();
  --cell_->seals;
  cell_->close_if_unused();
}

std::shared_ptr<void> Seal::note_on(const Tensor& tensor) {
  const Lock held = lock();
  const Cell* cell = Cell::find(storage_of(tensor));
  return cell && cell->alert() ? cell->note.lock() : nullptr;
}

int64_t watches_on(const Tensor& tensor) {
  const Lock held = lock();
  const Cell* cell = Cell::find(storage_of(tensor));
  return cell ? cell->watches : 0;
}

int64_t bytes_copied() {
  return copied;
}

void release_callback(const Tensor& tensor) {
  const Lock held = lock();
  Cell* cell = Cell::find(storage_of(tensor));
  if (!cell) return;
  if (cell->alert()) cell->copy_out("");
  cell->uninstall();
}

void excuse(c10::StorageImpl* storage, uint32_t before, uint32_t after) {
  const Lock held = lock();
  if (const Cell* cell = Cell::find(storage); cell && cell->alert()) cell->excuse(before, after);
}

}  // namespace safe_ops::saved
