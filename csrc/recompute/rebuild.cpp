#include "rebuild.h"

#include <ATen/record_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <numeric>

#include "../saved/direct.h"
#include "../saved/streams.h"
#include "ledger.h"
#include "ref.h"

namespace safe_ops::recompute {

Rebuild::Rebuild(Cell& cell, bool to_keep) {
  add(cell);
  for (auto step = steps_.rbegin(); step != steps_.rend(); ++step) {
    step->is_spent = step == steps_.rbegin() ? to_keep : step->is_spent && step->other_readers == 0;
    for (const Input& input : step->inputs) {
      if (!input.watch && !step->is_spent) steps_[input.step].is_spent = false;
    }
  }
}

size_t Rebuild::add(Cell& cell) {
  const auto is_this = [&](const Step& step) { return step.cell.get() == &cell; };
  if (const auto known = std::find_if(steps_.begin(), steps_.end(), is_this); known != steps_.end())
    return known - steps_.begin();

  Step step{cell.shared_from_this()};
  step.cache = cell.cache_;
  step.other_readers = cell.readers_.size();
  // If the model still holds the tensor, a rebuild would only put a second one beside it.
  if (!step.cache && !verifying && torch::autograd::get_current_graph_task_id() >= 0) {
    step.values = cell.tensor();
    step.filled_on = cell.filled_on_;
  }
  if (!step.cache && !step.values.defined()) {
    step.recipe = cell.recipe;
    step.original = cell.original_;
    // The longest chain goes first, so that no other input waits in memory meanwhile.
    const auto& inputs = cell.inputs_;
    const auto length = [&](size_t i) { return inputs[i]->watch_ ? 0 : inputs[i]->cell_->work_.moved; };
    c10::SmallVector<size_t, 8> order(inputs.size());
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](size_t a, size_t b) { return length(a) > length(b); });
    step.inputs.resize(inputs.size());
    for (const size_t i : order) {
      if ((step.inputs[i].watch = inputs[i]->watch_)) continue;
      step.inputs[i].step = add(*inputs[i]->cell_);
      Step& from = steps_[step.inputs[i].step];
      // Caching a pooling's input would take more than dropping its output has saved. Casts come several in a row.
      if (from.readers == 0) from.may_wait = from.cell->bytes <= cell.bytes || cell.recipe->only_casts;
      ++from.readers, --from.other_readers;
    }
  }
  steps_.push_back(std::move(step));
  return steps_.size() - 1;
}

Tensor Rebuild::run() {
  const saved::DirectDispatch direct;
  for (Step& step : steps_) {
    if (step.recipe) compute(step);
    if (step.cache) step.values = step.cache->get();
    if (step.filled_on && !step.recipe) saved::wait_for(*step.filled_on, step.values);
    step.inputs.clear();
    const LedgerLock lock;
    Cell& cell = *step.cell;
    if (step.is_spent && (&step == &steps_.back() || !policy::is_negligible(cell.burden(), cell.bytes))) {
      cell.keep(step.values);
    } else if (step.recipe && step.may_wait && step.other_readers > 0 && cell.ledger.has_room_for(cell.bytes)) {
      cell.cache(step.values);
    }
  }
  Tensor values = std::move(steps_.back().values);
  steps_.clear();
  return values;
}

void Rebuild::compute(Step& step) {
  RECORD_FUNCTION("safe_ops::rebuild", c10::ArrayRef<const c10::IValue>());
  count(Event::Rebuilt);
  const Layout& layout = step.cell->output->layout;
  const auto stream = saved::current_stream(layout.device());
  std::vector<Tensor> inputs;
  for (const auto& [watch, index] : step.inputs) {
    Step& from = steps_[index];
    inputs.push_back(watch ? watch->get() : step.recipe->ingredients[inputs.size()].geometry.in(from.values));
    if (!watch && --from.readers == 0) from.values.reset();
    if (stream != step.cell->output->stream && inputs.back().device() == layout.device())
      saved::note_use(inputs.back(), *stream);
  }
  step.values = step.recipe->run(inputs, layout);
  inputs.clear();
  if (!layout.matches(step.values) || !fills_storage(step.values)) step.values = layout.empty().copy_(step.values);

  if (!step.original.defined()) return;
  TORCH_CHECK(saved::flat(step.values, step.values.nbytes(), at::kByte).equal(step.original), "safe_ops: a ",
              step.values.toString(), " ", step.values.sizes(), " that ", step.recipe->name(),
              " has rebuilt differs from the one in the forward pass.");
  count(Event::Verified);
}

}  // namespace safe_ops::recompute
