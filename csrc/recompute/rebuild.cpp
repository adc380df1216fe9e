#include "rebuild.h"

#include <ATen/record_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include "../saved/direct.h"
#include "../saved/streams.h"
#include "expression.h"
#include "ledger.h"

namespace safe_ops::recompute {

Rebuild::Rebuild(Cell& cell, bool to_keep) {
  gather(cell);
  link();
  for (auto step = steps_.rbegin(); step != steps_.rend(); ++step) {
    step->is_spent = step == steps_.rbegin() ? to_keep : step->is_spent && step->other_readers == 0;
    for (const Input& input : step->inputs) {
      if (!input.watch && !step->is_spent) steps_[input.step].is_spent = false;
    }
  }
}

Rebuild::Step Rebuild::step_for(Cell& cell) {
  Step step{cell.shared_from_this()};
  step.cache = cell.cache_;
  step.other_readers = cell.readers_.size();
  // If the model still holds the tensor, a rebuild would only put a second one beside it.
  if (!step.cache && !verifying && torch::autograd::get_current_graph_task_id() >= 0) {
    step.values = cell.tensor();
    step.filled_on = cell.filled_on_;
  }
  if (step.cache || step.values.defined()) return step;
  step.recipe = cell.recipe;
  step.digest = cell.digest_;
  if (fuse(step)) return step;
  for (const auto& input : cell.inputs_) add_input(step, *input);
  return step;
}

Rebuild::Input& Rebuild::add_input(Step& step, const Ref& ref) {
  Cell& from = *ref.cell_;
  const bool is_candidate = ref.watch_ && from.standing.is_candidate;
  Input& input =
      step.inputs.emplace_back(Input{ref.watch_, is_candidate ? from.seal().storage() : c10::Storage(), &from});
  if (!ref.watch_) input.geometry = ref.geometry_;
  return input;
}

// A program's inputs are all in memory at once, so no more of them may be rebuilt than one operator has.
bool Rebuild::fuse(Step& step) {
  const Cell& cell = *step.cell;
  const Layout& layout = cell.output->layout;
  const auto is_dropped = [](const std::shared_ptr<Ref>& ref) { return !ref->watch_; };
  if (layout.numel() < smallest_fused || std::none_of(cell.inputs_.begin(), cell.inputs_.end(), is_dropped) ||
      !cell.recipe->has_formula(layout) || !has_checked_programs(layout.device(), layout.sizes().size()))
    return false;
  auto program = std::make_shared<ProgramWriter>(layout);
  Expression expression(*program, /*for_nodes=*/false);
  step.result = expression.compute(cell);
  const auto& leaves = expression.leaves;
  const auto rebuilt =
      std::count_if(leaves.begin(), leaves.end(), [&](const auto& leaf) { return is_dropped(leaf.ref); });
  if (expression.cells == 1 || rebuilt > 2) return false;
  for (const Expression::Leaf& leaf : leaves) {
    Input& input = add_input(step, *leaf.ref);
    input.loaded = leaf.loaded;
    input.is_shared = leaf.is_shared;
  }
  step.program = std::move(program);
  step.recipes = expression.cells;
  return true;
}

// The longest chain goes first, so that no other input waits in memory meanwhile. A budget's chains are as long as the
// model, and go in the order of the forward pass, which is known to have fitted.
void Rebuild::gather(Cell& root) {
  const uint64_t visit = root.visit = Cell::next_visit();
  c10::SmallVector<Step, 2> path;
  path.push_back(step_for(root));
  while (!path.empty()) {
    Cell* next = nullptr;
    for (const Input& input : path.back().inputs) {
      if (!input.watch && input.cell->visit != visit && (!next || input.cell->work_.moved > next->work_.moved))
        next = input.cell;
    }
    if (next) {
      next->visit = visit;
      path.push_back(step_for(*next));
    } else {
      steps_.push_back(path.pop_back_val());
    }
  }
  if (root.is_budgeted())
    std::sort(steps_.begin(), steps_.end(),
              [](const Step& a, const Step& b) { return a.cell->serial < b.cell->serial; });
}

void Rebuild::link() {
  for (Step& step : steps_) {
    step.cell->step_ = &step - steps_.data();
    for (Input& input : step.inputs) {
      if (input.watch) continue;
      Step& from = steps_[input.step = input.cell->step_];
      // Caching a pooling's input would take more than dropping its output has saved. Casts come several in a row.
      if (from.readers == 0) from.may_wait = from.cell->bytes <= step.cell->bytes || step.recipe->only_casts;
      ++from.readers, from.other_readers -= !input.is_shared;
    }
  }
}

Tensor Rebuild::run() {
  const saved::DirectDispatch direct;
  for (Step& step : steps_) {
    if (step.recipe) compute(step);
    if (step.cache) step.values = step.cache->get();
    if (step.filled_on && !step.recipe) saved::wait_for(*step.filled_on, step.values);
    step.inputs.clear();
    settle(step);
  }
  Tensor values = std::move(steps_.back().values);
  steps_.clear();
  return values;
}

// A budget keeps whatever will be read again, and drops it once more if there turns out to be no room.
void Rebuild::settle(const Step& step) const {
  const LedgerLock lock;
  Cell& cell = *step.cell;
  const bool is_last = &step == &steps_.back();
  if (cell.is_budgeted()) {
    if (step.recipe) cell.ledger.room.note_rebuilt(cell);
    if (is_last || step.other_readers > 0 || cell.standing.is_source) cell.keep(step.values);
  } else if (step.is_spent && (is_last || !policy::is_negligible(cell.burden(), cell.bytes))) {
    cell.keep(step.values);
  } else if (step.recipe && step.may_wait && step.other_readers > 0 && cell.ledger.has_room_for(cell.bytes)) {
    cell.cache(step.values);
  }
}

Tensor Rebuild::run_program(Step& step, std::vector<Tensor>& inputs) {
  ProgramWriter& program = *step.program;
  const auto is_spare = [&](const Tensor& input) { return Recipe::is_spare(input, program.domain()); };
  const auto spare = std::find_if(inputs.begin(), inputs.end(), is_spare);
  Tensor values = spare == inputs.end() ? program.domain().empty() : *spare;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const bool fits = program.give(step.inputs[i].loaded, std::move(inputs[i]));
    TORCH_CHECK(fits, "safe_ops: a tensor from which another was to be rebuilt has changed its shape or dtype.");
  }
  program.store(step.result, values);
  program.run();
  return values;
}

void Rebuild::compute(Step& step) {
  RECORD_FUNCTION("safe_ops::rebuild", c10::ArrayRef<const c10::IValue>());
  count(Event::Rebuilt, step.recipes);
  count(Event::InPassing, step.recipes - 1);
  const Layout& layout = step.cell->output->layout;
  const auto stream = saved::current_stream(layout.device());
  std::vector<Tensor> inputs;
  for (const Input& input : step.inputs) {
    const auto& watch = input.watch;
    Step& from = steps_[input.step];
    inputs.push_back(watch ? watch->get() : input.geometry.in(from.values));
    if (!watch && --from.readers == 0) from.values.reset();
    if (stream != step.cell->output->stream && inputs.back().device() == layout.device())
      saved::note_use(inputs.back(), *stream);
  }
  step.values = step.program ? run_program(step, inputs) : step.recipe->run(inputs, layout);
  inputs.clear();
  if (!layout.matches(step.values) || !fills_storage(step.values)) step.values = layout.empty().copy_(step.values);

  if (!step.digest) return;
  TORCH_CHECK(digest_of(step.values) == step.digest, "safe_ops: a ", step.values.toString(), " ", step.values.sizes(),
              " that ", step.recipe->name(), " has rebuilt differs from the one in the forward pass.");
  count(Event::Verified, step.recipes);
}

}  // namespace safe_ops::recompute
