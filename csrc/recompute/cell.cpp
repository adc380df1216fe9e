#include "cell.h"

#include <c10/util/bit_cast.h>
#include <c10/util/hash.h>
#include <torch/csrc/autograd/graph_task.h>

#include "../saved/direct.h"
#include "../saved/host.h"
#include "../saved/streams.h"
#include "ledger.h"
#include "ref.h"
#include "shards.h"

namespace safe_ops::recompute {
namespace {

// A chain of recipes is cut at this many paths, which bounds every walk over them.
constexpr int64_t kMostPaths = 48;

// Under a budget a chain is as long as the graph. Where it runs through tensors with no gradient, as it does from one
// step's detached state to the next, it is cut at this many of those.
constexpr int64_t kMostUntracked = 64;

// A search looks at this many readers, or a tensor that is read at every step of a loop would make it quadratic.
constexpr size_t kFewReaders = 8;

// All NaNs count as one, since a program's need not have the bits of stock's.
template <class Element>
size_t digest_of_numbers(const Tensor& values) {
  size_t digest = 0;
  for (const float value : c10::ArrayRef(values.const_data_ptr<Element>(), values.numel()))
    digest = c10::hash_combine(digest, value == value ? c10::bit_cast<uint32_t>(value) : UINT32_MAX);
  return digest;
}

}  // namespace

Cell::Cell(const Tensor& tensor, uint32_t due_bumps)
    : ledger(Ledger::of(tensor.device())),
      bytes(tensor.storage().nbytes()),
      is_parameter(saved::host.is_parameter(tensor)),
      seal_(std::in_place, tensor, due_bumps) {}

// A chain of recipes is freed by the first of its cells, link by link, since it may be deeper than the stack.
Cell::~Cell() {
  thread_local std::vector<std::shared_ptr<const Recipe>>* unwinding = nullptr;
  if (!recipe || !is_budgeted()) return;
  if (unwinding) {
    unwinding->push_back(std::move(recipe));
    return;
  }
  std::vector<std::shared_ptr<const Recipe>> rest;
  unwinding = &rest;
  for (recipe.reset(); !rest.empty(); recipe.reset()) {
    recipe = std::move(rest.back());
    rest.pop_back();
  }
  unwinding = nullptr;
}

uint64_t Cell::next_visit() {
  static uint64_t latest = 0;
  return ++latest;
}

std::shared_ptr<Cell> Cell::on(const Tensor& tensor) {
  if (!is_ordinary(tensor)) return nullptr;
  const LedgerLock lock;
  auto cell = std::static_pointer_cast<Cell>(saved::Seal::note_on(saved::storage_of(tensor)));
  return cell && cell->seal_->is_on(tensor) && cell->seal_->has_same_version() ? cell : nullptr;
}

std::shared_ptr<Cell> Cell::of(const Tensor& tensor) {
  const LedgerLock lock;
  if (auto found = on(tensor)) return found;
  auto cell = std::make_shared<Cell>(tensor, 0);
  cell->seal_->leave_note(cell);
  return cell;
}

std::shared_ptr<Cell> Cell::written(const Tensor& tensor, std::shared_ptr<Recipe> recipe, uint32_t due_bumps,
                                    bool under_budget) {
  if (!is_ordinary(tensor) || !fills_storage(tensor) || may_change_unseen(tensor)) return nullptr;
  const LedgerLock lock;
  auto cell = std::make_shared<Cell>(tensor, due_bumps);
  cell->seal_->leave_note(cell);
  cell->is_unexported = true;
  cell->output = {Layout::like(tensor), saved::Geometry::of(tensor), saved::current_stream(tensor.device())};
  if (!recipe) return cell;
  for (Ingredient& ingredient : recipe->ingredients) {
    if (!under_budget && ingredient.is_followed && cell->paths_ + ingredient.cell->paths_ > kMostPaths) {
      ingredient.is_followed = false;
      ingredient.cell->end_chain();
    }
    if (ingredient.is_lost()) {
      cell->lacks_reliable_ingredient = ingredient.is_unreliable();
      return cell;
    }
    if (!ingredient.is_followed) continue;
    if (!under_budget) cell->paths_ += ingredient.cell->paths_;
    const int64_t untracked = ingredient.cell->standing.untracked + !ingredient.requires_grad;
    cell->standing.untracked = std::max(cell->standing.untracked, under_budget ? untracked : 0);
  }
  if (cell->standing.untracked > kMostUntracked) {
    cell->standing.untracked = 0;
    return cell;
  }
  cell->recipe = std::move(recipe);
  if (under_budget) inherit_shard(*cell);
  if (under_budget && verifying) cell->digest_ = digest_of(tensor);
  count(Event::Made);
  return cell;
}

// The seal is asked last, so that its answer holds for the memory that is returned.
c10::Storage Cell::memory() const {
  c10::Storage found = seal_->storage();
  return found && seal_->is_intact() ? std::move(found) : c10::Storage();
}

Tensor Cell::tensor() const {
  c10::Storage found = memory();
  return found ? output->geometry.in(std::move(found), seal_->counter()) : Tensor();
}

void Cell::drop(std::vector<std::shared_ptr<Ref>> inputs) {
  inputs_ = std::move(inputs);
  work_ = recipe->work;
  for (auto input = inputs_.begin(); input != inputs_.end(); ++input) {
    const Cell& from = *(*input)->cell_;
    const auto is_same = [&](const auto& earlier) { return earlier->cell_.get() == &from; };
    if (from.form() == Form::Dropped && std::none_of(inputs_.begin(), input, is_same)) work_ += from.work_;
  }
  for (Ref* reader : readers_) {
    reader->role_ == Ref::Role::Node ? reader->note_dropped() : reader->watch_.reset();
  }
  account();
}

void Cell::keep(const Tensor& values) {
  if (form() != Form::Dropped) return;
  if (!seal_->is_on(values) || !seal_->is_intact()) move_to(values);
  std::vector<std::shared_ptr<saved::Watch>> watches;  // all are made first, since that may fail
  for (const Ref* reader : readers_) watches.push_back(reader->watch_on(values));
  auto watch = watches.begin();
  for (Ref* reader : readers_) {
    (*watch)->note_filled_on(filled_on_);
    reader->watch_ = std::move(*watch++);
  }
  inputs_.clear();
  cache_.reset();
  account();
  if (is_budgeted()) ledger.room.note_kept(*this);
}

std::shared_ptr<saved::Watch> Cell::watch_on(const Tensor& view) const {
  auto watch = saved::Watch::make_unsaved(view, saved::no_tensor(), saved::no_tensor(), /*parameter=*/false);
  watch->note_filled_on(filled_on_);
  return watch;
}

void Cell::note_digest() {
  if (!verifying || digest_) return;
  if (const Tensor whole = tensor(); whole.defined()) digest_ = digest_of(whole);
}

// In the last pass its ingredients can then go before the node makes its gradients. In an earlier one they may stand
// beside it only if what is saved elsewhere makes up for them.
bool Cell::is_kept_once_rebuilt() const {
  if (torch::autograd::get_current_graph_task_id() < 0) return false;
  return !torch::autograd::get_current_graph_task_keep_graph() ||
         (ledger.saving() < saving_ && !policy::is_negligible(burden(), bytes));
}

void Cell::serve(const Tensor& values) {
  if (form() != Form::Dropped) return;
  if (node_readers_ > 1) cache(values);
  if (!seal_->is_intact()) move_to(values);
  if (--waiting_ > 0) return;
  cache_.reset();
  account();
}

void Cell::cache(const Tensor& values) {
  if (form() != Form::Dropped || cache_) return;
  if (!seal_->is_intact()) move_to(values);
  cache_ = saved::Watch::make_exact(values);
  cache_->note_filled_on(saved::current_stream(values.device()));
  waiting_ = node_readers_;
  account();
}

// Whoever saves the rebuilt tensor, as a pass that is to be differentiated does, then finds this same cell.
void Cell::move_to(const Tensor& values) {
  seal_.emplace(values);
  seal_->leave_note(weak_from_this());
  filled_on_ = saved::current_stream(values.device());
  has_moved_ = true;
  standing.is_overwritten = false;
  standing.pin.reset();
}

// An ingredient's bytes are shared out among the cells that are rebuilt from it, in proportion to theirs.
double Cell::burden(bool unowned) const {
  if (is_budgeted()) return bytes;
  double sum = 0;
  for (const auto& input : inputs_) {
    const Cell& from = *input->cell_;
    if (from.node_readers_ > 0 || from.is_parameter) continue;
    const bool is_dropped = from.form() == Form::Dropped;
    if (unowned && (from.shape_readers_ > 0 || (!is_dropped && from.seal_->has_owners()))) continue;
    sum += (is_dropped ? from.burden(unowned) : from.bytes) * bytes / from.dependent_bytes_;
  }
  return sum;
}

int64_t Cell::largest_step() const {
  if (is_budgeted()) return 0;
  int64_t largest = 0;
  for (const auto& input : inputs_) {
    const Cell& from = *input->cell_;
    if (from.form() == Form::Dropped && !from.is_saved_by_stock())
      largest = std::max({largest, from.bytes_to_rebuild(), from.largest_step()});
  }
  return largest;
}

void Cell::add_dependents(std::vector<std::shared_ptr<Cell>>& found) const {
  if (node_readers_ > 0 || (readers_.size() > kFewReaders && policy::is_negligible(bytes, dependent_bytes_))) return;
  for (const Ref* reader : readers_) {
    auto dependent = reader->dependent_.lock();
    if (!dependent || dependent->is_budgeted()) continue;
    dependent->node_readers_ > 0 ? found.push_back(std::move(dependent)) : dependent->add_dependents(found);
  }
}

std::shared_ptr<saved::Watch> Cell::exact_watch(const saved::Geometry& view) const {
  auto reader = readers_.rbegin();
  for (size_t i = 0; i < std::min(readers_.size(), kFewReaders); ++i, ++reader) {
    const auto& watch = (*reader)->watch_;
    const bool is_exact = (*reader)->is_exact_ || (standing.is_overwritten && watch->overwritten());
    if (is_exact && (*reader)->geometry_ == view) return watch;
  }
  return nullptr;
}

void Cell::end_chain() {
  ends_chain_ = true;
  if (form() == Form::Unread) recipe.reset();
}

void Cell::forget_recipe() {
  if (form() == Form::Dropped) return;
  recipe.reset();
  standing.shard.reset();
}

void Cell::note_overwritten() {
  standing.is_overwritten = true;
  standing.pin.reset();
}

void Cell::for_each_dependent(c10::function_ref<void(Cell&)> visit) const {
  for (const Ref* reader : readers_) {
    const auto dependent = reader->dependent_.lock();
    if (dependent && dependent->form() == Form::Dropped) visit(*dependent);
  }
}

bool Cell::is_made_from(const Cell& other) const {
  return recipe && std::any_of(recipe->ingredients.begin(), recipe->ingredients.end(), [&](const Ingredient& each) {
           return each.cell.get() == &other || (each.is_followed && each.cell->is_made_from(other));
         });
}

std::shared_ptr<saved::Watch> Cell::cast_of() const {
  if (form() != Form::Dropped || !recipe->only_casts) return nullptr;
  return recipe->ingredients[0].origin == Ingredient::Origin::Parameter ? inputs_[0]->watch_
                                                                        : inputs_[0]->cell_->cast_of();
}

void Cell::add(Ref& reader) {
  if (reader.role_ != Ref::Role::Recipe) ledger.add_node();
  if (reader.role_ == Ref::Role::Shape) return void(++shape_readers_);
  reader.place_ = readers_.insert(readers_.end(), &reader);
  node_readers_ += reader.role_ == Ref::Role::Node;
  dependent_bytes_ += reader.dependent_bytes_;
  account();
}

void Cell::remove(Ref& reader) {
  if (reader.role_ != Ref::Role::Recipe) ledger.remove_node();
  if (reader.role_ == Ref::Role::Shape) return void(--shape_readers_);
  readers_.erase(reader.place_);
  node_readers_ -= reader.role_ == Ref::Role::Node;
  dependent_bytes_ -= reader.dependent_bytes_;
  if (readers_.empty()) {
    inputs_.clear();
    cache_.reset();
    if (ends_chain_) recipe.reset();
  } else if (node_readers_ == 0 && !is_parameter) {
    if (!is_budgeted()) ledger.note_orphan(*this);
    if (reader.role_ == Ref::Role::Node) ledger.room.note_stranded(*this);
  }
  if (reader.position_ == standing.needed_at) {
    standing.needed_at = standing.born;
    auto other = readers_.rbegin();
    for (size_t i = 0; i < std::min(readers_.size(), kFewReaders); ++i, ++other)
      standing.needed_at = std::max(standing.needed_at, (*other)->position_);
  }
  account();
}

void Cell::account() {
  const bool takes_memory = form() == Form::Kept || cache_;
  const int64_t now = is_parameter ? 0 : (node_readers_ > 0) * bytes - takes_memory * bytes;
  ledger.add_saving(now - std::exchange(saving_, now));
}

size_t digest_of(const Tensor& tensor) {
  const saved::DirectDispatch direct;
  const Tensor values = saved::flat(tensor, tensor.numel(), tensor.scalar_type()).cpu();
  if (values.scalar_type() == at::kFloat) return digest_of_numbers<float>(values);
  if (values.scalar_type() == at::kHalf) return digest_of_numbers<c10::Half>(values);
  if (values.scalar_type() == at::kBFloat16) return digest_of_numbers<c10::BFloat16>(values);
  return std::hash<std::string_view>()({static_cast<const char*>(values.const_data_ptr()), values.nbytes()});
}

bool fills_storage(const Tensor& tensor) {
  return tensor.storage_offset() == 0 && tensor.is_non_overlapping_and_dense() &&
         tensor.nbytes() == tensor.storage().nbytes();
}

}  // namespace safe_ops::recompute
