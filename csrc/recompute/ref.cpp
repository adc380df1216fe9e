#include "ref.h"

#include <ATen/ops/empty_strided.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include "../saved/direct.h"
#include "../saved/host.h"
#include "../saved/streams.h"
#include "ledger.h"
#include "plan.h"
#include "rebuild.h"
#include "shards.h"

namespace safe_ops::recompute {
namespace {

// safe_ops/_tools/memory/events.py reads these.
void mark(const Cell& cell, const char* reason) {
  const c10::Storage memory = marking.load(std::memory_order_relaxed) ? cell.seal().storage() : c10::Storage();
  if (!memory) return;
  const auto address = reinterpret_cast<uintptr_t>(memory.data());
  RECORD_FUNCTION(c10::str("safe_ops::memory why ", address, ' ', reason), c10::ArrayRef<const c10::IValue>());
}

}  // namespace

std::shared_ptr<Ref> Ref::make(Role role, saved::Geometry geometry) {
  return {new Ref(role, std::move(geometry)), &LedgerLock::dispose};
}

std::shared_ptr<Ref> Ref::save(const Tensor& tensor, bool recompute, bool exact) {
  saved::Watch::drop_needless_copies();
  const bool has_cell = is_ordinary(tensor);
  if (has_cell && recompute) Ledger::of(tensor.device()).review();
  const bool under_budget = has_cell && recompute && Budget::applies_to(tensor.device());
  const LedgerLock lock;
  const auto cell = has_cell ? Cell::of(tensor) : nullptr;
  if (cell && cell->is_blank) return to_shape(tensor);
  auto ref = make(Role::Node, cell ? saved::Geometry::of(tensor) : saved::Geometry());
  ref->is_exact_ = exact;
  ref->is_parameter_ = saved::host.is_parameter(tensor);
  recompute = recompute && cell && !ref->is_parameter_;

  const bool for_budget = cell && !ref->is_parameter_ && (under_budget || cell->is_budgeted());
  recompute = recompute && !for_budget;
  if (for_budget) end_chain_at_edge(*cell, tensor);

  Event verdict = Event::KeptAnyway;
  if (recompute && cell->form() != Cell::Form::Kept) {
    verdict = cell->form() == Cell::Form::Dropped ? Event::Used : try_to_drop(*cell);
  } else if (cell && cell->form() == Cell::Form::Dropped) {
    cell->keep(cell->tensor());
  }
  if (verdict == Event::Used) {
    ref->join(cell);
    ref->note_dropped();
    cell->ledger.note_dropped(*cell);
    return ref;
  }
  ref->watch_ =
      exact ? saved::Watch::make_exact(tensor, ref->is_parameter_) : saved::Watch::make(tensor, ref->is_parameter_);
  if (cell) ref->join(cell);
  if (for_budget) ref->join_budget(tensor, under_budget);
  if (!recompute) return ref;
  count(verdict);
  if (verdict == Event::KeptAnyway) return ref;
  mark(*cell, name_of(verdict));
  cell->ledger.note_refused(*cell, /*may_change=*/verdict == Event::NoGain || verdict == Event::TooCostly);
  note_kept(*cell);
  return ref;
}

void Ref::join_budget(const Tensor& tensor, bool in_scope) {
  Cell& cell = *cell_;
  position_ = cell.ledger.room.note_saved(cell, in_scope);
  const Event reason = cell.recipe ? Event::HasRoom : Event::NoRecipe;
  count(reason);
  mark(cell, name_of(reason));
  note_kept(cell);
  // On stock it would live until backward, so the model need not have told the allocator of this stream.
  const auto stream = cell.output ? saved::current_stream(tensor.device()) : std::nullopt;
  if (stream && stream != cell.output->stream) saved::note_use(tensor, *stream);
}

Event Ref::try_to_drop(Cell& cell) {
  const Plan plan(cell);
  if (plan.verdict() != Event::Used) return plan.verdict();
  for (const auto& ingredient : plan.carry_out()) {
    mark(*ingredient, "kept: other tensors are rebuilt from it");
    note_kept(*ingredient);
  }
  return Event::Used;
}

// Lets go of what this cell can stand in for, now that it is kept: the mask of the activation that wrote it, and
// tensors that were kept for want of it, as the sigmoid's output in `x * x.sigmoid()` is until the product saves `x`.
void Ref::note_kept(Cell& cell) {
  const auto mask = std::exchange(cell.mask, {}).lock();
  if (const Tensor output = mask ? cell.tensor() : Tensor(); output.defined()) {
    auto watch = saved::Watch::make_exact(output);
    const auto bits = mask->cell_;
    mask->geometry_ = cell.output->geometry;
    mask->watch_ = std::move(watch);
    cell.ledger.add_node();  // so that the step does not seem to end in between
    mask->leave();
    mask->join(cell.shared_from_this());
    cell.ledger.remove_node();
    if (!cell.is_budgeted()) cell.end_chain();
    count(Event::MaskDropped);
  }
  for (const auto& other : cell.ledger.refused()) {
    const bool may_go = other->form() == Cell::Form::Kept && !other->ends_chain() && !other->has_dependents();
    const c10::Storage memory = may_go && other->is_made_from(cell) ? other->memory() : c10::Storage();
    if (memory && try_to_drop(*other) == Event::Used) other->ledger.note_dropped(*other);
  }
}

std::shared_ptr<Ref> Ref::to_shape(const Tensor& tensor) {
  saved::Watch::drop_needless_copies();
  const LedgerLock lock;
  auto ref = make(Role::Shape, saved::Geometry::of(tensor));
  ref->join(Cell::of(tensor));
  count(Event::Unread);
  return ref;
}

std::shared_ptr<Ref> Ref::to_ingredient(const Ingredient& ingredient, std::shared_ptr<saved::Watch> watch,
                                        Cell& dependent) {
  auto ref = make(Role::Recipe, ingredient.geometry);
  ref->watch_ = std::move(watch);
  ref->dependent_ = dependent.weak_from_this();
  ref->dependent_bytes_ = dependent.bytes;
  ref->join(ingredient.cell);
  return ref;
}

void Ref::join(std::shared_ptr<Cell> cell) {
  cell->add(*this);
  cell_ = std::move(cell);
}

void Ref::leave() {
  if (cell_) cell_->remove(*this);
}

void Ref::note_dropped() {
  cell_->note_digest();
  watch_.reset();
  cast_of_ = cell_->cast_of();
  is_exact_ = was_dropped_ = true;
  count(Event::Used);
}

std::shared_ptr<saved::Watch> Ref::watch_on(const Tensor& values) const {
  const Tensor view = geometry_.in(values);
  if (role_ == Role::Node) return saved::Watch::make_exact(view);
  return cell_->watch_on(view);
}

Tensor Ref::read(bool for_owner) {
  if (role_ == Role::Shape) return blank();
  std::optional<LedgerLock> lock(std::in_place);
  if (position_) cell_->ledger.room.note_read(position_);
  if (const auto watch = watch_) {
    const bool exact = is_exact_;
    lock.reset();
    return exact ? watch->get() : watch->follow();
  }
  Rebuild rebuild(*cell_, cell_->is_budgeted() || (for_owner && cell_->is_kept_once_rebuilt()));
  lock.reset();
  const Tensor values = rebuild.run();
  lock.emplace();
  if (for_owner) {
    cell_->serve(values);
  } else if (cell_->ledger.has_room_for(cell_->bytes)) {
    cell_->cache(values);
  }
  return geometry_.in(values);
}

// Any memory will do for the node. Some that is never filled takes no time, and lasts only while the node runs. Anyone
// else who may be looking, as through `grad_fn._saved_input`, must not take its contents for the tensor's.
Tensor Ref::blank() const {
  const auto node = torch::autograd::get_current_node();
  const bool is_observed = !node || compat::has_hooks(*node);
  const LedgerLock lock;
  c10::Storage memory = is_observed ? cell_->memory() : cell_->seal().storage();
  if (memory && int64_t(memory.nbytes()) >= cell_->bytes)
    return geometry_.in(std::move(memory), cell_->seal().counter());
  const saved::DirectDispatch direct;
  const Tensor made =
      at::empty_strided(geometry_.sizes, geometry_.strides, at::device(cell_->ledger.device).dtype(geometry_.dtype));
  if (is_observed) {
    const bool has_nan = made.is_floating_point() || made.is_complex();
    saved::flat(made, made.storage().nbytes() / made.element_size(), made.scalar_type()).fill_(has_nan ? NAN : 0);
  }
  const auto cell = Cell::of(made);
  cell->is_blank = true;
  cell->ledger.remember(cell);
  return made;
}

bool Ref::has_original() const {
  const LedgerLock lock;
  return role_ == Role::Node && !was_dropped_;
}

bool Ref::has_formula() const {
  const LedgerLock lock;
  return cell_ && cell_->form() == Cell::Form::Dropped && cell_->recipe->has_formula(cell_->output->layout);
}

bool Ref::is_rebuilt() const {
  const LedgerLock lock;
  return cell_ && cell_->has_moved();
}

void Ref::retire() {
  const LedgerLock lock;
  if (!watch_) return;
  watch_->retire();
  is_exact_ = false;
}

std::shared_ptr<saved::Watch> Ref::parameter() const {
  const LedgerLock lock;
  return is_parameter_ ? watch_ : cast_of_;
}

}  // namespace safe_ops::recompute
