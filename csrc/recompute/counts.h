// What has become of this process's recipes, and the switches by which they are checked.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

namespace safe_ops::recompute {

// Each event, with the name under which Python sees its count. A name that begins with "kept" is the reason for which
// a saved tensor was not replaced.
#define SAFE_OPS_EVENTS(ROW)                          \
  ROW(Made, "made")                                   \
  ROW(Used, "used")                                   \
  ROW(Rebuilt, "rebuilt")                             \
  ROW(InPassing, "rebuilt in passing")                \
  ROW(Verified, "verified")                           \
  ROW(MaskDropped, "masks dropped")                   \
  ROW(Unread, "not read")                             \
  ROW(HasRoom, "kept: the budget has room for it")    \
  ROW(NoRecipe, "kept: it has no recipe")             \
  ROW(KeptAnyway, "kept: something else keeps it")    \
  ROW(NoGain, "kept: its ingredients are no smaller") \
  ROW(TooCostly, "kept: rebuilding costs too much")   \
  ROW(Gone, "kept: an ingredient is gone")            \
  ROW(Unreliable, "kept: an ingredient may change unseen")

#define SAFE_OPS_ROW(event, name) event,
enum class Event { SAFE_OPS_EVENTS(SAFE_OPS_ROW) Count };
#undef SAFE_OPS_ROW

inline const char* name_of(Event event) {
#define SAFE_OPS_ROW(event, name) name,
  static constexpr const char* names[] = {SAFE_OPS_EVENTS(SAFE_OPS_ROW)};
#undef SAFE_OPS_ROW
  return names[size_t(event)];
}

inline std::array<std::atomic<int64_t>, size_t(Event::Count)> counts{};

inline void count(Event event, int64_t times = 1) {
  counts[size_t(event)].fetch_add(times, std::memory_order_relaxed);
}

// Keeps a copy of each tensor that a recipe replaces, and compares every rebuild with it.
inline std::atomic<bool> verifying{false};

// Notes in the running profile why each tensor is kept, for `memory`.
inline std::atomic<bool> marking{false};

// The fewest bytes for which an operator's output gets a recipe. A recipe's own records take about a quarter of this.
inline std::atomic<int64_t> smallest_tagged{4096};

// On a GPU a smaller tensor is not worth a launch, unless a budget asks for its memory.
inline std::atomic<int64_t> smallest_launched{1 << 20};

}  // namespace safe_ops::recompute
