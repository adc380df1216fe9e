// Tags, on which recipes travel from the op that wrote a tensor to the ops that save it.
#pragma once

#include <thread>

#include "recipe.h"

namespace safe_ops::recompute {

class Mask;
class Rebuilt;
class Slot;

// Marks a storage as holding just what one op wrote, so every view of it finds the tag. It lapses at the first mutable
// access. Only the thread that made a tag finds it or changes it, and so tags need no lock.
class Tag : public std::enable_shared_from_this<Tag> {
 public:
  // Null unless the tensor fills its storage. The recipe may be null. See Seal for `due_bumps`.
  static std::shared_ptr<Tag> attach(const Tensor& tensor, std::shared_ptr<Recipe> recipe, uint32_t due_bumps = 0);
  static std::shared_ptr<Tag> on(const Tensor& tensor);

  Tag(const Tensor& tensor, uint32_t due_bumps);

  // The tagged tensor, with no history. It is undefined once that has been written or freed.
  Tensor tensor() const;
  int64_t bytes() const { return layout.numel() * int64_t(geometry_.dtype.itemsize()); }

  // Whether that tensor's storage is among the ingredients, or theirs.
  bool is_made_from(const Tensor& tensor) const;

  saved::Seal seal;
  const Layout layout;
  const std::optional<c10::Stream> stream;  // on which the op ran
  std::shared_ptr<const Recipe> recipe;
  bool lacks_reliable_ingredient = false;  // why it has no recipe

  std::weak_ptr<Rebuilt> rebuilt;          // once the recipe is in use
  std::vector<std::weak_ptr<Slot>> slots;  // the savers that have kept the tensor, and could still let go of it
  std::weak_ptr<Mask> mask;                // the op's own, if the tensor could stand in for it

 private:
  const saved::Geometry geometry_;
  const std::thread::id thread_ = std::this_thread::get_id();
  int64_t steps_ = 1;  // the recipes that this one leads to, counted once for each path
};

// Whether a tensor covers its storage, and reads each element of it once.
bool fills_storage(const Tensor& tensor);

}  // namespace safe_ops::recompute
