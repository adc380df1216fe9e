#include "allocators.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/flat_hash_map.h>
#include <pthread.h>

#include "../compat/allocator.h"
#include "../saved/barrier.h"
#include "../saved/host.h"
#include "../saved/thread_state.h"
#include "pages.h"
#include "room.h"

namespace safe_ops::recompute::allocators {
namespace {

// The CPU's, and then each GPU's.
std::atomic<Room*> rooms[2 + std::numeric_limits<c10::DeviceIndex>::max()];

// PyTorch keeps no total for the CPU, so this one does.
class Counting final : public c10::Allocator {
 public:
  // It is never destroyed, because tensors are still being freed while the process exits.
  static Counting& get() {
    static Counting& only = *new Counting;
    return only;
  }

  c10::DataPtr allocate(size_t bytes) override {
    if (Room* room = rooms[0]) {
      room->before_allocating(bytes);
      if (room->fears_holes(bytes)) pages::map_large_blocks();
    }
    c10::DataPtr memory = inner_.allocate(bytes);
    pages::after_allocating(memory.get(), bytes);
    if (!memory || !inner_.is_simple_data_ptr(memory) || !memory.compare_exchange_deleter(free_, &free)) return memory;
    const std::lock_guard lock(mutex);
    blocks[memory.get()] = {int64_t(bytes), next++};
    total += bytes;
    return memory;
  }

  c10::DeleterFnPtr raw_deleter() const override { return free_ ? &free : nullptr; }
  void copy_data(void* to, const void* from, size_t bytes) const override { inner_.copy_data(to, from, bytes); }

  struct Block {
    int64_t bytes;
    uint64_t number;
  };

  std::mutex mutex;
  ska::flat_hash_map<const void*, Block> blocks;
  uint64_t next = 0, since = 0;
  std::atomic<int64_t> total{0};

 private:
  Counting() : inner_(*c10::GetCPUAllocator()), free_(inner_.raw_deleter()) {
    pthread_atfork([] { get().mutex.lock(); }, [] { get().mutex.unlock(); }, [] { get().mutex.unlock(); });
    c10::SetCPUAllocator(this, /*priority=*/UINT8_MAX);
  }

  // oneDNN also brings memory here that it had before the count began.
  static void free(void* memory) {
    Counting& self = get();
    {
      const std::lock_guard lock(self.mutex);
      if (const auto found = self.blocks.find(memory); found != self.blocks.end()) {
        if (found->second.number >= self.since) self.total -= found->second.bytes;
        self.blocks.erase(found);
      }
    }
    self.free_(memory);
  }

  c10::Allocator& inner_;
  const c10::DeleterFnPtr free_;
};

compat::Allocate stock_on_cuda = nullptr;

c10::Device current_gpu() {
  return c10::impl::VirtualGuardImpl(c10::kCUDA).getDevice();
}

c10::DataPtr allocate_within_budget(c10::Allocator* allocator, size_t bytes) {
  Room* room = bytes && Budget::is_in_use() ? rooms[1 + current_gpu().index()].load() : nullptr;
  if (!room) return stock_on_cuda(allocator, bytes);
  // The caching allocator rounds up, and hands out a large block whole unless over a MiB of it would be left.
  constexpr size_t kMiB = 1 << 20;
  saved::Workspaces& workspaces = saved::this_thread().workspaces;
  if (!room->before_allocating(bytes + 512 + (bytes > kMiB ? kMiB : 0), bytes > workspaces.optional_above)) {
    if (!workspaces.first_refused) workspaces.first_refused = bytes;
    C10_THROW_ERROR(OutOfMemoryError, "safe_ops: the budget has no room for this workspace.");
  }
  for (int failures = 0;; ++failures) {
    try {
      c10::DataPtr memory = stock_on_cuda(allocator, bytes);
      if (failures) room->note_full();
      return memory;
    } catch (const c10::OutOfMemoryError&) {
      if (!room->after_failure(bytes, failures)) throw;
    }
  }
}

// A step that has saved nothing under our hooks is none of ours, and keeps its error as it is.
void add_advice(c10::OutOfMemoryError& error, c10::Device device) {
  const saved::Held held = saved::bytes_held(device);
  if (held.others + held.parameters == 0) return;
  const Room* room = rooms[1 + device.index()];
  error.add_context(c10::str("safe_ops: ", held.others >> 20, " MiB of activations were kept for backward; ",
                             room && room->is_open()
                                 ? "the budget can drop no more, so try a smaller batch"
                                 : "try budget=\"auto\" in patch() or convert(), which recomputes what does not fit",
                             ", or run `python -m safe_ops memory` on the script."));
}

c10::DataPtr allocate_on_cuda(c10::Allocator* allocator, size_t bytes) {
  try {
    return allocate_within_budget(allocator, bytes);
  } catch (c10::OutOfMemoryError& error) {
    add_advice(error, current_gpu());
    throw;
  }
}

}  // namespace

uint64_t start_counting() {
  Counting& cpu = Counting::get();
  const std::lock_guard lock(cpu.mutex);
  return cpu.next;
}

bool is_counted(const void* memory, uint64_t since) {
  Counting& cpu = Counting::get();
  const std::lock_guard lock(cpu.mutex);
  const auto found = cpu.blocks.find(memory);
  return found != cpu.blocks.end() && found->second.number >= since;
}

void count_since(uint64_t since) {
  Counting& cpu = Counting::get();
  const std::lock_guard lock(cpu.mutex);
  if (std::exchange(cpu.since, since) == since) return;
  int64_t total = 0;
  for (const auto& [memory, block] : cpu.blocks) total += block.number >= since ? block.bytes : 0;
  cpu.total = total;
}

int64_t bytes_allocated(c10::Device device) {
  if (device.is_cpu()) return Counting::get().total;
  const auto known = compat::cuda_bytes_allocated(device.index());
  return known ? *known : saved::host.bytes_allocated(device);
}

void watch_gpus() {
  [[maybe_unused]] static const bool once = (compat::precede_cuda_allocations(&allocate_on_cuda, stock_on_cuda), true);
}

void announce_to(Room& room, c10::Device device) {
  if (device.is_cuda()) watch_gpus();
  rooms[device.is_cpu() ? 0 : 1 + device.index()] = &room;
}

void with_optional_workspaces(c10::function_ref<void()> run) {
  saved::Workspaces& workspaces = saved::this_thread().workspaces;
  const auto restore = c10::make_scope_exit([&, outer = workspaces] { workspaces = outer; });
  for (workspaces = {0, 0};; workspaces = {workspaces.first_refused, 0}) {
    try {
      return run();
    } catch (const c10::Error&) {
      if (!workspaces.first_refused) throw;
    }
  }
}

}  // namespace safe_ops::recompute::allocators
