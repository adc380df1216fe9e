#include "policy.h"

#include <algorithm>
#include <cmath>

namespace safe_ops::recompute::policy {
namespace {

// By Hardware. The GPU's row is an H100's in 16 bits, from its data sheet: 3.35 TB/s, and two thirds of 989 TFLOPS.
constexpr Speeds kSpeeds[] = {{8, 1e5, 4}, {200, 8e6, 2}};

// The most time that a recipe may add to the step for each byte that it frees: by moving bytes, of which one pointwise
// op moves 2 or 3, and by products.
constexpr double kMostMoved = 16, kMostInProducts = 12.5;

// A rebuild also reads recipes that are in use already. They are usually shared, but at worst they all run for it, and
// then it may take this many times the prices.
constexpr double kWithShared = 2;

// A step may be this many times as large as the result, as it is before a cast. A larger one would raise the peak by
// more than the recipe saves.
constexpr int64_t kLargestStep = 2;

// Whatever else keeps an ingredient may let go of it, and then the recipe alone holds it until the ledger's next
// review.
constexpr int64_t kLargestFree = 8;

// Pinned ingredients may take this share of the result. They stand beside it for a while, as its gradient will later.
constexpr double kMostPinned = 0.7;

constexpr double kNegligible = 16;

// Backward must have freed this many times a tensor's size before it is cached, since gradients need room too.
constexpr int64_t kRoom = 4;

// Half of that is enough for a tensor that is this many times smaller than all that is held.
constexpr int64_t kSlight = 32;

// Losing a source for good counts as this many passes over it.
constexpr double kLostSource = 512;

// A neighbourhood may be this many times the room, since it can be rebuilt in parts. That shrinks with each rebuild,
// and after the last the cell stays. So no operator runs more often than this, however small the budget.
constexpr double kLargestNeighbourhood = 10, kShrinkage = 2;
constexpr int kMostRebuilds = 6;

// An MLP widens four times, and a vocabulary more.
constexpr int64_t kExpansion = 4;

// Some of what is saved must stay, for the rest to be rebuilt from.
constexpr double kDroppable = 0.75;

// A tensor that is this many times smaller than all that is in use is not the reason why a budget cannot be met.
constexpr int64_t kBlameless = 64;

// A chain of row-wise operators may need this many tensors at once, as a divergence between two models does.
constexpr int64_t kLongestChain = 16;

bool is_affordable(const Offer& offer, double freed) {
  const Speeds& speeds = speeds_of(offer.hardware);
  const double most_flops = kMostInProducts * speeds.element * speeds.flops;  // for each element
  const auto fits = [&](const Work& work, double bytes) {
    return work.moved <= kMostMoved * bytes && work.flops <= most_flops * bytes * offer.elements / offer.bytes;
  };
  return fits(offer.added, freed) && fits(offer.all, kWithShared * offer.bytes);
}

}  // namespace

const Speeds& speeds_of(Hardware hardware) {
  return kSpeeds[int(hardware)];
}

Event judge(const Offer& offer, bool may_be_shared) {
  const int64_t freed = offer.bytes - offer.newly_kept;
  // DenseNet's first `cat` gains nothing, and each later one gains all that the earlier ones have kept.
  if (freed < 0 || (freed == 0 && !may_be_shared)) return Event::NoGain;
  return is_affordable(offer, freed ? freed : offer.bytes) ? Event::Used : Event::TooCostly;
}

bool is_within_reach(const Offer& offer) {
  return is_affordable(offer, offer.bytes);
}

bool allows_step(int64_t step_bytes, int64_t bytes) {
  return step_bytes <= kLargestStep * bytes;
}

bool counts_as_free(int64_t ingredient_bytes, int64_t bytes, bool in_graph) {
  return ingredient_bytes <= (in_graph ? kLargestFree : 1) * bytes;
}

bool is_negligible(double ingredient_bytes, double bytes) {
  return ingredient_bytes * kNegligible <= bytes;
}

bool is_worth_pinning(const Offer& offer) {
  return offer.newly_kept <= kMostPinned * offer.bytes;
}

// The extra byte allows for the rounding of shares.
bool is_losing(double burden, int64_t largest_step, int64_t bytes) {
  return burden > bytes + 1 || !allows_step(largest_step, bytes);
}

bool has_room(int64_t freed, int64_t held, int64_t bytes) {
  return freed >= (bytes * kSlight <= held ? kRoom / 2 : kRoom) * bytes;
}

double time_of(const Work& work, Hardware hardware) {
  const Speeds& speeds = speeds_of(hardware);
  return speeds.launch + work.moved + work.flops / speeds.flops;
}

double time_of(const Neighbourhood& around, int64_t bytes) {
  return around.is_lost ? kLostSource * bytes : around.time;
}

// This is the rule of Dynamic Tensor Rematerialization (Kirisame et al., 2021). A cell grows dearer as its neighbours
// go, which spaces the kept ones out like checkpoints.
double price(double time, int64_t bytes, int64_t distance) {
  return time / bytes / (distance + 1);
}

bool allows_eviction(const Neighbourhood& around, int64_t room) {
  return around.rebuilds < kMostRebuilds &&
         around.bytes <= room * kLargestNeighbourhood / std::pow(kShrinkage, around.rebuilds);
}

int64_t slack(int64_t limit) {
  return limit / 512;
}

int64_t heap_allowance(int64_t room) {
  return std::max<int64_t>(room / 16, 32 << 20);
}

bool expands(int64_t elements, int64_t source_elements) {
  return elements > kExpansion * source_elements;
}

int64_t spare(int64_t free, int64_t saved) {
  return free + int64_t(kDroppable * std::max<int64_t>(saved, 0));
}

bool lacks_room(const Demand& demand, int64_t spare, int64_t used, int misjudged) {
  const double copies = std::min<double>(std::ldexp(demand.copies, misjudged), kLongestChain);
  return copies * demand.bytes + demand.gradients > spare && demand.bytes * kBlameless >= used;
}

bool is_wide(int64_t bytes, int64_t spare) {
  return bytes * kLongestChain > spare;
}

int64_t after_failure(int64_t bytes, int64_t used, int earlier_failures) {
  return std::max(bytes, used / 64) << std::min(earlier_failures, 8);
}

int64_t regrowth(int64_t limit) {
  return limit / 1024;
}

}  // namespace safe_ops::recompute::policy
