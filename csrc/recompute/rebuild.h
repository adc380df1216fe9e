// Computing a dropped cell's values again.
#pragma once

#include "cell.h"

namespace safe_ops::recompute {

// Make it with the ledgers' lock held, and run it once, without. It holds all that it needs, so cells may change form
// in between. Each step is computed once, however many read it, and is freed after the last of them.
class Rebuild {
 public:
  // `to_keep` says that the cell is then to be kept. What only it needs can then go as soon as that has been read.
  Rebuild(Cell& cell, bool to_keep);
  Tensor run();

 private:
  struct Input {
    std::shared_ptr<saved::Watch> watch;
    c10::Storage in_use;   // which tells a budget that dropping it would free nothing
    Cell* cell = nullptr;  // this and its step, if there is no watch
    size_t step = 0;
    saved::Geometry geometry;  // likewise
    Symbol loaded;             // in the step's program
    bool is_shared = false;    // see Expression::Leaf
  };

  struct Step {
    std::shared_ptr<Cell> cell;
    std::shared_ptr<const Recipe> recipe;  // null if the values are at hand
    c10::SmallVector<Input, 3> inputs;
    std::shared_ptr<ProgramWriter> program;  // which stands for the recipe, and for some that lead to it
    Symbol result;
    int recipes = 1;
    std::shared_ptr<saved::Watch> cache;
    Tensor values;
    std::optional<size_t> digest;
    std::optional<c10::Stream> filled_on;
    int64_t readers = 0;        // in this rebuild, that have yet to read it
    int64_t other_readers = 0;  // which will want it again
    bool is_spent = true;       // nothing will need its ingredients again
    bool may_wait = false;      // for those
  };

  static Step step_for(Cell& cell);
  static Input& add_input(Step& step, const Ref& ref);
  static bool fuse(Step& step);
  void gather(Cell& root);
  void link();
  void settle(const Step& step) const;
  void compute(Step& step);
  static Tensor run_program(Step& step, std::vector<Tensor>& inputs);

  c10::SmallVector<Step, 2> steps_;  // each after those that it reads
};

}  // namespace safe_ops::recompute
