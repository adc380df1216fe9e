#include "policy.h"

#include <torch/csrc/autograd/graph_task.h>

#include "../compat.h"
#include "../saved/watch.h"
#include "rebuilt.h"

namespace safe_ops::recompute {
namespace {

double tune(const char* name, double otherwise) {
  const char* value = std::getenv(name);
  return value ? std::atof(value) : otherwise;
}

// What a recipe may add to the step, for each byte that it frees. One pointwise op moves 2 or 3.
const double kMostAddedBytes = tune("T_ADD", 16);

// Likewise for each element, in flops.
const double kMostAddedFlops = tune("T_FLOPS", 400);

// A rebuild also reads recipes that are in use already. They are usually shared, but at worst they all run for it, and
// then it may take this many times the limits above.
const double kWithShared = tune("T_SHARED", 2);

// A step that no node would have saved may be this many times as large as the result, as it is before a cast. A larger
// one would raise the peak by more than the recipe saves.
constexpr int64_t kLargestStep = 2;

// An ingredient this many times smaller than the result is pinned even if the recipe is of no use yet.
constexpr int64_t kNegligible = 16;

// Backward must have freed this many times a tensor's size before it is cached, since gradients need room too.
const double kRoom = tune("T_ROOM", 4);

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
  if (freed == 0 && root_.recipe->only_gathers && fresh_is_held_elsewhere()) return Event::Used;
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

bool Plan::fresh_is_held_elsewhere() const {
  return std::all_of(fresh_.begin(), fresh_.end(), [&](const Fresh& fresh) {
    int64_t ours = 1;
    for (const Step& step : steps_) {
      for (const Source& source : step.sources) ours += is_same(source.memory, fresh.memory);
    }
    c10::StorageImpl* storage = fresh.memory.unsafeGetStorageImpl();
    return compat::native_references(storage) - saved::watches_on(storage) > ours;
  });
}

bool Plan::add_step(Tag& tag) {
  totals_.added += tag.recipe->work;
  totals_.all += tag.recipe->work;
  if (!is_affordable(root_.bytes())) return false;
  Step step{&tag};
  for (const Ingredient& ingredient : tag.recipe->ingredients) {
    if (!find_source(ingredient, step.sources.emplace_back())) return false;
  }
  steps_.push_back(std::move(step));
  return true;
}

bool Plan::find_source(const Ingredient& ingredient, Source& source) {
  if ((source.kept = ingredient.kept.lock())) return true;
  c10::Storage memory = ingredient.seal ? ingredient.seal->storage() : c10::Storage();
  const auto state = memory ? ingredient.seal->state() : saved::Seal::State::Broken;
  const bool is_there = state != saved::Seal::State::Broken;
  const auto is_this = [&](const Fresh& fresh) { return is_same(fresh.memory, memory); };
  const bool is_free = is_there && (state == saved::Seal::State::Watched || ingredient.is_parameter ||
                                    std::any_of(fresh_.begin(), fresh_.end(), is_this));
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
  const bool gains = verdict_ == Event::Used && totals_.fresh_bytes < root_.bytes();
  std::vector<Tensor> tensors;
  for (const Fresh& fresh : fresh_) {
    if (gains || int64_t(fresh.memory.nbytes()) * kNegligible <= root_.bytes()) {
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
        inputs.push_back({saved::Watch::make_exact(tensor_of(ingredient, source.memory), ingredient.is_parameter)});
      } else {
        inputs.push_back({source.kept, source.kept ? nullptr : ingredient.tag->rebuilt.lock()});
      }
    }
    step.tag->rebuilt = made.emplace_back(std::make_shared<Rebuilt>(*step.tag, std::move(inputs)));
  }
  for (const Fresh& fresh : fresh_) newly_kept.push_back(tensor_of(*fresh.ingredient, fresh.memory));
  return made.back();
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
