// Writing dropped cells into a program as their recipes, so that they are rebuilt as it runs and never stored.
#pragma once

#include "ref.h"

namespace safe_ops::recompute {

// Make it with the ledgers' lock held.
class Expression {
 public:
  static constexpr int kMostCells = 12;

  // A value that the program must be given.
  struct Leaf {
    std::shared_ptr<Ref> ref;
    Symbol loaded;
    bool is_shared;  // it is an ingredient of a cell that stays dropped for other readers
  };

  Expression(ProgramWriter& program, bool for_nodes) : program_(program), for_nodes_(for_nodes) {}

  // What the ref would read. It must broadcast to the program's sizes, in a dtype that can be loaded.
  Symbol read(const std::shared_ptr<Ref>& ref, bool is_shared = false);

  // For a dropped cell whose recipe has a formula.
  Symbol compute(const Cell& cell, bool is_shared = false);

  c10::SmallVector<Leaf, 8> leaves;
  int cells = 0;  // that it computes

 private:
  bool can_compute(const Ref& ref) const;

  struct Known {
    const Ref* ref;
    Symbol value;
  };

  ProgramWriter& program_;
  bool for_nodes_;  // or else for a rebuild
  c10::SmallVector<Known, 8> known_;
};

}  // namespace safe_ops::recompute
