// Refs: what a node or a recipe holds in place of a tensor, which is a cell and a view of it.
#pragma once

#include "cell.h"
#include "lock.h"

namespace safe_ops::recompute {

class Ref {
 public:
  // For a node. With `exact` unset, a write that bumps no version shows through a kept tensor, as it does on stock.
  // With `recompute`, this may drop the tensor's cell, or others.
  static std::shared_ptr<Ref> save(const Tensor& tensor, bool recompute, bool exact);

  // For a node that reads only the tensor's shape and strides.
  static std::shared_ptr<Ref> to_shape(const Tensor& tensor);

  // For the recipe of `dependent`, with the lock held. `watch` is null if the ingredient is dropped.
  static std::shared_ptr<Ref> to_ingredient(const Ingredient& ingredient, std::shared_ptr<saved::Watch> watch,
                                            Cell& dependent);

  // The values that were saved, for the node that saved them, or for a program that stands in for the recipe.
  Tensor get() { return read(/*for_owner=*/role_ != Role::Recipe); }

  // The same, for another node.
  Tensor peek() { return read(/*for_owner=*/false); }

  // Whether get() gives the saved tensor's own memory, or a copy that a write has caused.
  bool has_original() const;

  // Whether it is dropped, and a program could rebuild it in passing.
  bool has_formula() const;

  // Whether get() gives memory that the model has never had.
  bool is_rebuilt() const;

  // Stops guarding against writes, once the node has had the values for the last time.
  void retire();

  // The watch on the parameter that the tensor is, or is a cast of. It may be null.
  std::shared_ptr<saved::Watch> parameter() const;

 private:
  friend class Cell;
  friend class Expression;
  friend class LedgerLock;
  friend class Rebuild;

  enum class Role { Node, Shape, Recipe };

  Ref(Role role, saved::Geometry geometry) : role_(role), geometry_(std::move(geometry)) {}
  static std::shared_ptr<Ref> make(Role role, saved::Geometry geometry);
  static void note_kept(Cell& cell);
  static Event try_to_drop(Cell& cell);

  void join(std::shared_ptr<Cell> cell);
  void join_budget(const Tensor& tensor, bool in_scope);
  void leave();
  void note_dropped();
  std::shared_ptr<saved::Watch> watch_on(const Tensor& values) const;
  Tensor read(bool for_owner);
  Tensor blank() const;

  const Role role_;
  saved::Geometry geometry_;
  std::shared_ptr<Cell> cell_;           // null for a tensor that is not ordinary
  std::list<Ref*>::iterator place_;      // among its readers
  std::shared_ptr<saved::Watch> watch_;  // while it is kept
  bool is_exact_ = true;

  // A node's.
  bool is_parameter_ = false, was_dropped_ = false;
  std::shared_ptr<saved::Watch> cast_of_;
  int64_t position_ = 0;  // under a budget; see Standing

  // A recipe's.
  std::weak_ptr<Cell> dependent_;
  int64_t dependent_bytes_ = 0;
};

}  // namespace safe_ops::recompute
