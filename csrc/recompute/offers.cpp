#include "offers.h"

#include <list>

#include "policy.h"

namespace safe_ops::recompute {
namespace {

// Nothing tells us when a storage is freed, so the tensors that have pins are checked at every operator. Most are saved
// within a few operators. Beyond this many, the oldest is taken to be one that never will be.
constexpr size_t kMostPinning = 16;

struct Pinning {
  std::shared_ptr<Tag> tag;
  std::thread::id thread;
  std::list<saved::Pin> pins;
};

// One list serves all threads, since backward may run on another than forward did. The barriers' lock guards it.
auto& pinning = *new std::list<Pinning>;
std::atomic<size_t> pinning_count{0};

template <class Condition>
void release_pins_if(const Condition& is_spent) {
  if (pinning_count.load(std::memory_order_relaxed) == 0) return;
  std::list<Pinning> spent;  // freed after the lock
  const saved::Lock held = saved::lock_barriers();
  for (auto next = pinning.begin(); next != pinning.end();) {
    if (const auto entry = next++; is_spent(*entry)) spent.splice(spent.end(), pinning, entry);
  }
  pinning_count = pinning.size();
}

void pin(const std::shared_ptr<Tag>& tag, const std::vector<Tensor>& tensors) {
  if (tensors.empty()) return;
  std::list<Pinning> entries(1);  // the new one, and then any that it displaces
  entries.front() = {tag, std::this_thread::get_id()};
  for (const Tensor& tensor : tensors) entries.front().pins.emplace_back(tensor);
  const saved::Lock held = saved::lock_barriers();
  pinning.splice(pinning.end(), entries);
  const auto is_mine = [](const Pinning& entry) { return entry.thread == std::this_thread::get_id(); };
  if (size_t(std::count_if(pinning.begin(), pinning.end(), is_mine)) > kMostPinning) {
    entries.splice(entries.end(), pinning, std::find_if(pinning.begin(), pinning.end(), is_mine));
  }
  pinning_count = pinning.size();
}

// A tag that has lapsed holds no tensor's memory, so these are weeded only when their number has doubled.
void remember(const std::shared_ptr<Tag>& tag) {
  thread_local std::vector<std::shared_ptr<Tag>> tags;
  thread_local size_t limit = 0;
  if (tags.size() >= limit) {
    const auto has_lapsed = [](const std::shared_ptr<Tag>& each) { return !each->seal.is_undisturbed(); };
    tags.erase(std::remove_if(tags.begin(), tags.end(), has_lapsed), tags.end());
    limit = 2 * tags.size() + 16;
  }
  tags.push_back(tag);
}

}  // namespace

std::shared_ptr<Tag> offer(const Tensor& tensor, std::shared_ptr<Recipe> recipe, uint32_t due_bumps) {
  auto tag = Tag::attach(tensor, std::move(recipe), due_bumps);
  if (!tag) return nullptr;
  remember(tag);
  if (tag->recipe) pin(tag, Plan(*tag).worth_pinning());
  release_spent_pins();
  return tag;
}

void release_spent_pins(const Tag* decided) {
  release_pins_if([&](const Pinning& entry) { return entry.tag.get() == decided || !entry.tag->seal.holds(); });
}

void release_own_pins() {
  release_pins_if([](const Pinning& entry) { return entry.thread == std::this_thread::get_id(); });
}

void enter_backward() {
  if (note_backward_pass()) release_pins_if([](const Pinning&) { return true; });
}

}  // namespace safe_ops::recompute
