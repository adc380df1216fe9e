// Cells: one record for each storage, at one version, that backward may need.
#pragma once

#include <c10/util/FunctionRef.h>

#include <list>

#include "../saved/seal.h"
#include "../saved/watch.h"
#include "recipe.h"
#include "standing.h"

namespace safe_ops::recompute {

class Ledger;
class Ref;

// A cell holds no memory itself. While it is kept, each of its readers has a watch. While it is dropped, it is a reader
// of its ingredients' cells. Call the members that are not static with the ledgers' lock held.
class Cell : public std::enable_shared_from_this<Cell> {
 public:
  enum class Form { Unread, Kept, Dropped };

  // The cell for what a tensor's storage holds now, or null. Any view finds it, until the next mutable access.
  static std::shared_ptr<Cell> on(const Tensor& tensor);

  // The same, but it makes one if need be. The tensor must be ordinary.
  static std::shared_ptr<Cell> of(const Tensor& tensor);

  // A new cell for a tensor that an op has just written, or null if its memory cannot be relied on. The recipe may be
  // null. See Seal for `due_bumps`.
  static std::shared_ptr<Cell> written(const Tensor& tensor, std::shared_ptr<Recipe> recipe, uint32_t due_bumps = 0,
                                       bool under_budget = false);

  // A number that no cell's `visit` has had yet.
  static uint64_t next_visit();

  Cell(const Tensor& tensor, uint32_t due_bumps);
  ~Cell();

  Form form() const { return !inputs_.empty() ? Form::Dropped : readers_.empty() ? Form::Unread : Form::Kept; }

  // Where the values are now, as the op left them or as they were last rebuilt. Null if that was written or freed.
  c10::Storage memory() const;
  Tensor tensor() const;  // the same as the op's output, with no history
  const saved::Seal& seal() const { return *seal_; }
  bool has_moved() const { return has_moved_; }                      // to rebuilt memory
  std::shared_ptr<saved::Watch> watch_on(const Tensor& view) const;  // of that memory, for a recipe

  // The changes of form. Each takes effect for all readers.
  void drop(std::vector<std::shared_ptr<Ref>> inputs);  // one for each ingredient
  void keep(const Tensor& values);

  // A dropped cell's values have been rebuilt, on the current stream. `serve` is for a node, and `cache` holds them for
  // later readers.
  void serve(const Tensor& values);
  void cache(const Tensor& values);
  bool is_kept_once_rebuilt() const;  // for a node

  // While it is dropped, its share of the memory that is kept only for recipes. With `unowned`, that leaves out what
  // would be alive on stock too.
  double burden(bool unowned = false) const;

  // What its own recipe allocates, and the most of that for a step of its rebuild that stock would not have kept.
  int64_t bytes_to_rebuild() const { return bytes + recipe->workspace; }
  int64_t largest_step() const;

  // Adds the dropped cells that nodes read and that are rebuilt from this one, if it could be a burden to them.
  void add_dependents(std::vector<std::shared_ptr<Cell>>& found) const;

  // A watch by which a recipe can read that view of a kept cell, even if its memory has been written. It may be null.
  std::shared_ptr<saved::Watch> exact_watch(const saved::Geometry& view) const;

  // Whether a new recipe that reads it would lead on to its own.
  bool can_be_followed(bool under_budget = false) const {
    return recipe && (under_budget || (form() != Form::Kept && !is_budgeted()));
  }

  // Later recipes start from its memory. It forgets its own once that is not in use, which bounds every chain.
  void end_chain();
  bool ends_chain() const { return ends_chain_; }
  void forget_recipe();  // now, unless it is dropped

  // An operator that has this cell for an ingredient has written over its memory.
  void note_overwritten();

  // Visits each dropped cell that is rebuilt from this one directly.
  void for_each_dependent(c10::function_ref<void(Cell&)> visit) const;

  // Whether that cell is among the ingredients, or theirs.
  bool is_made_from(const Cell& other) const;

  bool is_budgeted() const { return standing.born > 0; }
  bool is_read_by_node() const { return node_readers_ > 0; }
  bool is_saved_by_stock() const { return node_readers_ > 0 || shape_readers_ > 0; }
  bool has_dependents() const { return dependent_bytes_ > 0; }
  const Work& work() const { return work_; }  // of a rebuild that finds nothing cached

  // While it is dropped, the watch on the parameter that it is a cast of. It may be null.
  std::shared_ptr<saved::Watch> cast_of() const;

  Ledger& ledger;
  const int64_t bytes;
  const bool is_parameter;
  const uint64_t serial = next_visit();  // which is higher than its ingredients'
  uint64_t visit = 0;                    // the latest walk that has reached it
  Standing standing;

  // What the op wrote. It is there if the cell has ever had a recipe.
  struct Output {
    Layout layout;
    saved::Geometry geometry;
    std::optional<c10::Stream> stream;
  };
  std::optional<Output> output;
  std::shared_ptr<const Recipe> recipe;
  bool lacks_reliable_ingredient = false;  // why it has no recipe
  bool is_unexported = false;              // DLPack had no pointer to it when it was sealed
  bool is_blank = false;                   // it has no values, and stands for a tensor that backward does not read
  std::weak_ptr<Ref> mask;                 // the op's own, for which this cell can stand in

 private:
  friend class Expression;
  friend class Rebuild;
  friend class Ref;

  void add(Ref& reader);
  void remove(Ref& reader);
  void move_to(const Tensor& values);
  void account();
  void note_digest();

  std::optional<saved::Seal> seal_;
  std::optional<c10::Stream> filled_on_;  // if its memory is a rebuild's
  int64_t paths_ = 1;                     // the recipes that its own leads to, counted once for each path
  bool ends_chain_ = false, has_moved_ = false;
  std::optional<size_t> digest_;  // of its bytes, while verifying
  size_t step_ = 0;               // its place in the latest rebuild

  std::list<Ref*> readers_;
  int64_t node_readers_ = 0;
  int64_t shape_readers_ = 0;    // which are not among the readers
  int64_t dependent_bytes_ = 0;  // of the dropped cells among the readers
  int64_t saving_ = 0;           // its part in the ledger's

  // While it is dropped.
  std::vector<std::shared_ptr<Ref>> inputs_;
  Work work_;
  std::shared_ptr<saved::Watch> cache_;  // watched, because a node may write to what it is given
  int64_t waiting_ = 0;                  // the nodes that have yet to read the cache
};

// A hash of the bytes of a tensor that fills its storage.
size_t digest_of(const Tensor& tensor);

// Whether a tensor covers its storage, and reads each element of it once.
bool fills_storage(const Tensor& tensor);

}  // namespace safe_ops::recompute
