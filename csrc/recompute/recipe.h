// Recipes: how to compute a tensor again, bit for bit, from its ingredients.
//
// A recipe keeps no memory alive. Whether it is used is the policy's decision, when something saves the tensor.
#pragma once

#include "../launch/program.h"
#include "../saved/barrier.h"
#include "../saved/geometry.h"
#include "../saved/watch.h"
#include "policy.h"

namespace safe_ops::recompute {

class Cell;

// A tensor that an op has read.
struct Ingredient {
  enum class Origin {
    Ordinary,   // an activation, an input or a buffer
    Parameter,  // so that keeping it costs nothing
    Private,    // we have made it
    Unreliable  // it may change unseen
  };

  std::shared_ptr<Cell> cell;
  saved::Geometry geometry;
  Origin origin = Origin::Ordinary;
  bool is_followed = false;     // its cell's recipe may be a step of the rebuild
  bool is_overwritten = false;  // by the op, so that nothing but that recipe can give it
  bool requires_grad = false;

  // What a watch needs to know of the tensor itself, and not just of its storage.
  c10::VariableVersion counter{c10::VariableVersion::DISABLED};
  uint32_t version = 0;
  const c10::StorageImpl* storage = nullptr;    // which the cell leaves when it is rebuilt
  saved::WeakTensor root = saved::no_tensor();  // the tensor, or the one that it is a view of
  saved::WeakTensor view = saved::no_tensor();  // the tensor, if it is a view

  // Call before anything writes to the tensor. `borrowed` counts the references to it that the op's call has.
  static Ingredient of(const Tensor& tensor, int64_t borrowed);

  // For the tensor that the op is about to overwrite.
  static Ingredient overwritten(const Tensor& tensor);

  // For a tensor that nothing else can reach. Hold it until the recipe has been offered.
  static Ingredient owned(const Tensor& tensor);

  // Its cell's, or null if the values are no longer there. Call it with the ledgers' lock held.
  c10::Storage memory() const;

  std::shared_ptr<saved::Watch> watch_on(const c10::Storage& memory) const;

  bool is_unreliable() const { return origin == Origin::Unreliable; }
  bool is_lost() const { return !cell || (is_overwritten && !is_followed); }
};

// Whether a tensor's memory may change or go with no call of the barrier, and so must not be relied on.
bool may_change_unseen(const Tensor& tensor);

// Whether an op's output is large enough to get a recipe.
bool is_worth_tagging(const Tensor& tensor);

class Recipe {
 public:
  virtual ~Recipe() = default;

  // `inputs` has each ingredient's values. One that nothing else refers to may be overwritten.
  virtual Tensor run(std::vector<Tensor>& inputs, const Layout& layout) const = 0;
  virtual std::string name() const = 0;

  // Whether a program can give the same bits, and then the value for at most two inputs. `layout` is the result's.
  virtual bool has_formula(const Layout&) const { return false; }
  virtual Symbol formula(ProgramWriter&, c10::ArrayRef<Symbol> /*inputs*/, const Layout&) const { return {}; }

  std::vector<Ingredient> ingredients;
  Work work;
  int64_t workspace = 0;  // the bytes that its kernel takes besides the result, where that is known to be much
  bool only_casts = false;
  bool only_joins = false;  // as `cat` does: its ingredients may well be joined again, and then be shared
  bool only_picks = false;  // as `index_select` does: it may read but little of an ingredient

  // Whether an input is a rebuilt tensor that this recipe alone reads, and that the result can take the place of.
  static bool is_spare(const Tensor& input, const Layout& layout);
};

}  // namespace safe_ops::recompute
