// The policy: the one place that decides whether a recipe stands in for a tensor, and what it starts from.
#pragma once

#include "counts.h"
#include "tag.h"

namespace safe_ops::recompute {

// The cheapest way to rebuild a tagged tensor, as things stand. It follows the recipe back to what backward keeps
// anyway, and keeps an ingredient itself where that takes fewer bytes than going further.
class Plan {
 public:
  explicit Plan(Tag& tag);

  // Used, or the reason for which the tensor is better kept.
  Event verdict() const { return verdict_; }

  // What has to stay alive for the plan to be carried out later, as far as that is worth its memory meanwhile.
  std::vector<Tensor> worth_pinning() const;

  // Carries out a plan whose verdict is Used. `newly_kept` receives the ingredients that nothing else was keeping.
  std::shared_ptr<Rebuilt> adopt(std::vector<Tensor>& newly_kept) const;

 private:
  // Where an ingredient comes from. With none of these, it is from the step for its tag.
  struct Source {
    std::shared_ptr<Value> kept;
    std::shared_ptr<Rebuilt> rebuilt;
    c10::Storage memory;
  };

  struct Step {
    Tag* tag;
    c10::SmallVector<Source, 3> sources;
  };

  struct Fresh {
    const Ingredient* ingredient;
    c10::Storage memory;
  };

  struct Totals {
    Work added;  // by this plan's steps
    Work all;    // with that of the recipes in use that they read
    int64_t fresh_bytes = 0;
  };

  bool add_step(Tag& tag);
  bool find_source(const Ingredient& ingredient, bool in_graph, Source& source);
  bool follow(Tag& tag, Source& source);
  bool is_affordable(double freed_bytes);
  bool costs_nothing(const Ingredient& ingredient, bool in_graph, const c10::Storage& memory) const;
  int64_t other_owners(const c10::Storage& memory) const;
  Event judge();

  Tag& root_;
  c10::SmallVector<Step, 4> steps_;  // each after those that it reads
  c10::SmallVector<Fresh, 4> fresh_;
  Totals totals_;
  bool hit_limit_ = false;
  Event verdict_;
};

// Whether an ingredient is small enough to be pinned or copied on the chance that it is needed, as a norm's weights
// are.
bool is_negligible(int64_t ingredient_bytes, int64_t result_bytes);

// Returns true the first time that this thread calls it in a backward pass, and then notes how much is held.
bool note_backward_pass();

// Whether a rebuilt ingredient of this size may stay in memory for its next reader, in the running backward pass.
bool has_room_for(int64_t bytes);

}  // namespace safe_ops::recompute
