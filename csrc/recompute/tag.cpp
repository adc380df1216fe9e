#include "tag.h"

#include "../saved/streams.h"
#include "counts.h"

namespace safe_ops::recompute {
namespace {

// Tags refer to those of their ingredients. A chain is cut at this length, which bounds every walk over them.
constexpr int64_t kMostSteps = 48;

}  // namespace

Tag::Tag(const Tensor& tensor, uint32_t due_bumps)
    : seal(tensor, due_bumps),
      layout(Layout::like(tensor)),
      stream(saved::current_stream(tensor.device())),
      geometry_(saved::Geometry::of(tensor)) {}

std::shared_ptr<Tag> Tag::attach(const Tensor& tensor, std::shared_ptr<Recipe> recipe, uint32_t due_bumps) {
  if (!is_ordinary(tensor) || !fills_storage(tensor) || may_change_unseen(tensor)) return nullptr;
  auto tag = std::make_shared<Tag>(tensor, due_bumps);
  tag->seal.leave_note(tag);
  if (!recipe) return tag;
  for (Ingredient& ingredient : recipe->ingredients) {
    if (ingredient.tag && tag->steps_ + ingredient.tag->steps_ > kMostSteps) ingredient.tag.reset();
    if (ingredient.is_lost()) {
      tag->lacks_reliable_ingredient = ingredient.is_unreliable();
      return tag;
    }
    if (ingredient.tag) tag->steps_ += ingredient.tag->steps_;
  }
  tag->recipe = std::move(recipe);
  count(Event::Made);
  return tag;
}

std::shared_ptr<Tag> Tag::on(const Tensor& tensor) {
  if (!is_ordinary(tensor)) return nullptr;
  auto tag = std::static_pointer_cast<Tag>(saved::Seal::note_on(tensor));
  const bool holds = tag && tag->thread_ == std::this_thread::get_id() && tag->seal.has_same_version();
  return holds ? tag : nullptr;
}

Tensor Tag::tensor() const {
  c10::Storage memory = seal.storage();
  const bool is_there = memory && seal.state() != saved::Seal::State::Broken;
  return is_there ? geometry_.in(std::move(memory), seal.counter()) : Tensor();
}

bool Tag::is_made_from(const Tensor& tensor) const {
  return recipe && std::any_of(recipe->ingredients.begin(), recipe->ingredients.end(), [&](const Ingredient& each) {
           return (each.seal && each.seal->is_on(tensor)) || (each.tag && each.tag->is_made_from(tensor));
         });
}

bool fills_storage(const Tensor& tensor) {
  return tensor.storage_offset() == 0 && tensor.is_non_overlapping_and_dense() &&
         tensor.nbytes() == tensor.storage().nbytes();
}

}  // namespace safe_ops::recompute
