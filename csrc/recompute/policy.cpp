#include "policy.h"

#include <torch/csrc/autograd/graph_task.h>

#include "../saved/watch.h"
#include "rebuilt.h"

namespace safe_ops::recompute {
namespace {

// What a recipe may add to the step, for each byte that it frees. One pointwise op moves 2 or 3.
constexpr double kMostAddedBytes = 16;

// Likewise for each element, in flops: a product may sum over 200 terms.
constexpr double kMostAddedFlops = 400;

// A rebuild also reads recipes that are in use already. They are usually shared, but at worst they all run for it, and
// then it may take this many times the limits above.
constexpr double kWithShared = 2;

// A step that no node would have saved may be this many times as large as the result, as it is before a cast. A larger
// one would raise the peak by more than the recipe saves.
constexpr int64_t kLargestStep = 2;

// What something else keeps may be let go early, as a discarded graph's is, and then the recipe alone would hold it. So
// it counts as free only up to this many times the result's size.
constexpr int64_t kLargestFree = 8;

// The ingredients are pinned if they take at most this share of the result, since they are extra until that is saved.
constexpr double kMostPinned = 0.7;

// An ingredient this many times smaller than the result may be pinned or copied even if that turns out to be of no use.
constexpr int64_t kNegligible = 16;

// Backward must have freed this many times a tensor's size before it is cached, since gradients need room too.
constexpr double kRoom = 4;

thread_local int latest_pass = -1;
thread_local int64_t watched_at_start = 0;

bool is_same(const c10::Storage& a, const c10::Storage& b) {
  return a.unsafeGetStorageImpl() == b.unsafeGetStorageImpl();
}

Tensor tensor_of(const Ingredient& ingredient, const c10::Storage& memory) {
  return ingredient.geometry.in(memory, ingredient.seal->counter());
}

}  // namespace

Plan::Plan(Tag& tag) : root_(tag), verdict_(judge()) {}

Event Plan::judge() {
  if (!root_.recipe) return root_.lacks_reliable_ingredient ? Event::Unreliable : Event::NoRecipe;
  if (!add_step(root_)) return hit_limit_ ? Event::TooCostly : Event::Gone;
  const int64_t freed = root_.bytes() - totals_.fresh_bytes;
  if (freed > 0) return is_affordable(freed) ? Event::Used : Event::TooCostly;
  // DenseNet's first `cat` gains nothing, and each later one gains all that the earlier ones have kept.
  const auto is_held = [&](const Fresh& fresh) { return other_owners(fresh.memory) > 0; };
  if (freed == 0 && root_.recipe->only_gathers && std::all_of(fresh_.begin(), fresh_.end(), is_held))
    return Event::Used;
  return hit_limit_ ? Event::TooCostly : Event::NoGain;
}

bool Plan::is_affordable(double freed_bytes) {
  const double elements_per_byte = double(root_.layout.numel()) / root_.bytes();
  const auto fits = [&](const Work& work, double bytes) {
    return work.moved <= kMostAddedBytes * bytes && work.flops <= kMostAddedFlops * bytes * elements_per_byte;
  };
  const bool affordable = fits(totals_.added, freed_bytes) && fits(totals_.all, kWithShared * root_.bytes());
  hit_limit_ = hit_limit_ || !affordable;
  return affordable;
}

// The tensors on a storage that are not ours.
int64_t Plan::other_owners(const c10::Storage& memory) const {
  int64_t ours = 1;
  for (const Step& step : steps_) {
    for (const Source& source : step.sources) ours += is_same(source.memory, memory);
  }
  return saved::owners_of(memory.unsafeGetStorageImpl()) - ours;
}

bool Plan::costs_nothing(const Ingredient& ingredient, bool in_graph, const c10::Storage& memory) const {
  const auto is_this = [&](const Fresh& fresh) { return is_same(fresh.memory, memory); };
  if (ingredient.origin == Ingredient::Origin::Parameter || std::any_of(fresh_.begin(), fresh_.end(), is_this))
    return true;
  // If the op recorded no node, whatever has saved its input is no part of the graph that will hold the recipe.
  const int64_t largest = (in_graph ? kLargestFree : 1) * root_.bytes();
  return ingredient.seal->state() == saved::Seal::State::Watched && int64_t(memory.nbytes()) <= largest;
}

bool Plan::add_step(Tag& tag) {
  totals_.added += tag.recipe->work;
  totals_.all += tag.recipe->work;
  if (!is_affordable(root_.bytes())) return false;
  Step step{&tag};
  const auto& ingredients = tag.recipe->ingredients;
  const bool in_graph =
      std::any_of(ingredients.begin(), ingredients.end(), [](const Ingredient& each) { return each.requires_grad; });
  for (const Ingredient& ingredient : ingredients) {
    if (!find_source(ingredient, in_graph, step.sources.emplace_back())) return false;
  }
  steps_.push_back(std::move(step));
  return true;
}

bool Plan::find_source(const Ingredient& ingredient, bool in_graph, Source& source) {
  if ((source.kept = ingredient.kept.lock())) return true;
  c10::Storage memory = ingredient.seal ? ingredient.seal->storage() : c10::Storage();
  const bool is_there = memory && ingredient.seal->state() != saved::Seal::State::Broken;
  const bool is_free = is_there && costs_nothing(ingredient, in_graph, memory);
  if (!is_free && ingredient.tag) {
    const Totals before = totals_;
    const size_t steps = steps_.size(), fresh = fresh_.size();
    if (follow(*ingredient.tag, source) &&
        (!is_there || totals_.fresh_bytes - before.fresh_bytes < int64_t(memory.nbytes()))) {
      return true;
    }
    totals_ = before;
    steps_.resize(steps);
    fresh_.resize(fresh);
    source = {};
  }
  if (!is_there) return false;
  if (!is_free) {
    totals_.fresh_bytes += memory.nbytes();
    fresh_.push_back({&ingredient, memory});
  }
  source.memory = std::move(memory);
  return true;
}

bool Plan::follow(Tag& tag, Source& source) {
  if ((source.rebuilt = tag.rebuilt.lock())) {
    totals_.all += source.rebuilt->work();
    return is_affordable(root_.bytes());
  }
  if (std::any_of(steps_.begin(), steps_.end(), [&](const Step& step) { return step.tag == &tag; })) return true;
  hit_limit_ = hit_limit_ || tag.bytes() > kLargestStep * root_.bytes();
  return tag.bytes() <= kLargestStep * root_.bytes() && add_step(tag);
}

std::vector<Tensor> Plan::worth_pinning() const {
  const bool gains = verdict_ == Event::Used && totals_.fresh_bytes <= kMostPinned * root_.bytes();
  std::vector<Tensor> tensors;
  for (const Fresh& fresh : fresh_) {
    const bool is_private = fresh.ingredient->origin == Ingredient::Origin::Private;
    if (is_private || is_negligible(fresh.memory.nbytes(), root_.bytes()) ||
        (gains && fresh.ingredient->requires_grad)) {
      tensors.push_back(tensor_of(*fresh.ingredient, fresh.memory));
    }
  }
  return tensors;
}

std::shared_ptr<Rebuilt> Plan::adopt(std::vector<Tensor>& newly_kept) const {
  c10::SmallVector<std::shared_ptr<Rebuilt>, 4> made;  // which keeps each alive until a later step reads it
  for (const Step& step : steps_) {
    std::vector<Rebuilt::Input> inputs;
    for (size_t i = 0; i < step.sources.size(); ++i) {
      const Ingredient& ingredient = step.tag->recipe->ingredients[i];
      const Source& source = step.sources[i];
      if (source.memory) {
        const bool is_parameter = ingredient.origin == Ingredient::Origin::Parameter;
        inputs.push_back({saved::Watch::make_unsaved(tensor_of(ingredient, source.memory), ingredient.root,
                                                     ingredient.view, is_parameter)});
      } else {
        inputs.push_back({source.kept, source.kept ? nullptr : ingredient.tag->rebuilt.lock()});
      }
    }
    step.tag->rebuilt = made.emplace_back(std::make_shared<Rebuilt>(*step.tag, std::move(inputs)));
  }
  for (const Fresh& fresh : fresh_) newly_kept.push_back(tensor_of(*fresh.ingredient, fresh.memory));
  return made.back();
}

bool is_negligible(int64_t ingredient_bytes, int64_t result_bytes) {
  return ingredient_bytes * kNegligible <= result_bytes;
}

bool note_backward_pass() {
  const int running = torch::autograd::get_current_graph_task_id();
  if (std::exchange(latest_pass, running) == running) return false;
  watched_at_start = saved::bytes_watched();
  return running >= 0;
}

bool has_room_for(int64_t bytes) {
  note_backward_pass();
  return latest_pass >= 0 && watched_at_start - saved::bytes_watched() >= kRoom * bytes;
}

}  // namespace safe_ops::recompute
