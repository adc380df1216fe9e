#include "expression.h"

#include "../saved/streams.h"
#include "ledger.h"

namespace safe_ops::recompute {

bool Expression::can_compute(const Ref& ref) const {
  if (ref.watch_ || cells == kMostCells) return false;
  const Cell& cell = *ref.cell_;
  const Cell::Output& output = *cell.output;
  // A budget's rebuild keeps what others will read, since that bounds its work.
  if (for_nodes_ ? verifying.load() : cell.is_budgeted() && (cell.readers_.size() > 1 || cell.standing.is_source))
    return false;
  return !cell.cache_ && ref.geometry_ == output.geometry && output.layout.sizes() == program_.domain().sizes() &&
         cell.recipe->has_formula(output.layout) && !cell.memory() &&
         output.stream == saved::current_stream(output.layout.device());
}

Symbol Expression::read(const std::shared_ptr<Ref>& ref, bool is_shared) {
  if (ref->position_) ref->cell_->ledger.room.note_read(ref->position_);
  const auto is_same = [&](const Known& each) {
    return each.ref->cell_ == ref->cell_ && each.ref->watch_ == ref->watch_ && each.ref->geometry_ == ref->geometry_;
  };
  const auto known = std::find_if(known_.begin(), known_.end(), is_same);
  Symbol value = known == known_.end() ? Symbol() : known->value;
  if (!value) {
    value = can_compute(*ref) ? compute(*ref->cell_, is_shared || ref->cell_->readers_.size() > 1) : Symbol();
    if (!value) leaves.push_back({ref, value = program_.load(ref->geometry_.dtype.toScalarType()), is_shared});
    known_.push_back({ref.get(), value});
  }
  return value;
}

Symbol Expression::compute(const Cell& cell, bool is_shared) {
  ++cells;
  c10::SmallVector<Symbol, 2> inputs;
  for (const auto& input : cell.inputs_) inputs.push_back(read(input, is_shared));
  return cell.recipe->formula(program_, inputs, cell.output->layout);
}

}  // namespace safe_ops::recompute
