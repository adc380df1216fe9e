// The policy: whether a tensor is dropped or kept. It sees only numbers, and every limit that it has is in policy.cpp.
#pragma once

#include <cstdint>

#include "counts.h"

namespace safe_ops::recompute {

struct Work {
  double moved = 0;  // the bytes that a plain copy would read and write in the same time
  double flops = 0;  // of convolutions and matrix products

  Work& operator+=(const Work& more) {
    moved += more.moved;
    flops += more.flops;
    return *this;
  }
};

enum class Hardware { Cpu, Gpu };

// What a device does in the time that a copy takes to move one byte, and what it takes to start an operator.
struct Speeds {
  double flops, launch;
  double element;  // the bytes of the dtype that has those flops; one twice as wide has about half
};

// What it would take to drop one tensor.
struct Offer {
  Hardware hardware;
  int64_t bytes, elements;
  int64_t newly_kept = 0;  // the bytes of the ingredients that nothing else keeps
  Work added;              // by the recipes that would come into use
  Work all;                // with that of the recipes in use that they read
};

// A cell that a budget might drop, with the dropped cells next to it, which would be rebuilt together.
struct Neighbourhood {
  double time = 0;
  int64_t bytes = 0;     // of those that nodes read
  int rebuilds = 0;      // the most that this backward pass has had of any
  bool is_lost = false;  // nothing could bring the cell back
};

// What an operator would take if its result were computed and not deferred.
struct Demand {
  int64_t bytes;
  double copies;          // of that size, which will be alive together
  int64_t gradients = 0;  // the bytes of other tensors' gradients
};

namespace policy {

const Speeds& speeds_of(Hardware hardware);

// Used, NoGain or TooCostly. `may_be_shared` says that the ingredients are likely to serve later tensors too.
Event judge(const Offer& offer, bool may_be_shared);

// False once no choice of ingredients could make the work so far worth while.
bool is_within_reach(const Offer& offer);

// Whether a rebuild may pass through a tensor of this size that stock would not have kept.
bool allows_step(int64_t step_bytes, int64_t bytes);

// Whether an ingredient that something else keeps costs nothing. `in_graph` says that this is the
// graph which will hold the recipe.
bool counts_as_free(int64_t ingredient_bytes, int64_t bytes, bool in_graph);

// Whether an ingredient is small enough to be pinned or copied on the chance that it is needed, as a norm's weights
// are.
bool is_negligible(double ingredient_bytes, double bytes);

// Whether the ingredients are worth their memory while nothing has saved the tensor yet.
bool is_worth_pinning(const Offer& offer);

// Whether a dropped tensor is better kept after all, given its share of what is kept only for recipes, and
// the largest step of its rebuild that stock would not have kept.
bool is_losing(double burden, int64_t largest_step, int64_t bytes);

// Whether a rebuilt ingredient may stay in memory for its next reader, when backward has freed that much so far.
bool has_room(int64_t freed, int64_t held, int64_t bytes);

// The rest is for a budget. A time is the bytes that a plain copy would read and write meanwhile.
double time_of(const Work& work, Hardware hardware);
double time_of(const Neighbourhood& around, int64_t bytes);

// The cell with the lowest price goes first. `distance` is how many operators away its next reader is.
double price(double time, int64_t bytes, int64_t distance);

// Whether the work stays bounded. `room` is what the step has for the tensors that backward needs.
bool allows_eviction(const Neighbourhood& around, int64_t room);

// What is left free for allocations that cannot be made room for, as those of a parallel loop's workers.
int64_t slack(int64_t limit);

// How much of a step's room on the CPU may come from malloc's heap, where it is quicker but may be lost in holes.
int64_t heap_allowance(int64_t room);

// Whether a result is so much larger than its source that it could be deferred.
bool expands(int64_t elements, int64_t source_elements);

// The room that could be made, when that much is free and that much is saved for backward.
int64_t spare(int64_t free, int64_t saved);

// Whether a result is to be deferred. `misjudged` counts the steps that have gone over the budget for want of that.
bool lacks_room(const Demand& demand, int64_t spare, int64_t used, int misjudged);

// Whether a result that fits is so large that what follows it may not.
bool is_wide(int64_t bytes, int64_t spare);

// How much is dropped when an allocation has failed, and how much more a full device is tried for at each step.
int64_t after_failure(int64_t bytes, int64_t used, int earlier_failures);
int64_t regrowth(int64_t limit);

}  // namespace policy
}  // namespace safe_ops::recompute
