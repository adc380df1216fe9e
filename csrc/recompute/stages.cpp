#include "stages.h"

#include "../launch/launch.h"
#include "cell.h"
#include "lock.h"

namespace safe_ops::recompute {

class Stages::Fused final : public Recipe {
 public:
  Tensor run(std::vector<Tensor>& inputs, const Layout& layout) const override {
    Forward call{layout.dtype(), layout.flat()};
    call.stage_count = 0;
    Tensor y;
    auto input = inputs.begin();
    for (const Step& step : steps) {
      Tensor& x = *input++;
      x = step.layout.conform(x);
      const bool is_residual =
          &step == &steps.front() && steps.size() > 1 && !step.normalizes && step.act.kind == Act::None;
      if (!y.defined() && is_spare(x, layout)) y = x;
      if (step.normalizes) call.shape = *step.normalizes;
      // A first step that only reads a tensor needs no stage: the second takes that tensor as its residual.
      if (is_residual) {
        call.residual = address(x);
      } else {
        const void* constants = step.normalizes ? address(*input++) : nullptr;
        call.stages[call.stage_count++] = {address(x), constants, step.act, step.activate_first};
      }
    }
    if (!y.defined() || call.stage_count > 1) y = layout.empty();
    call.y = y.mutable_data_ptr();
    Launch(layout.device()).forward(call);
    return y;
  }

  std::string name() const override { return "a kernel of safe_ops"; }

  bool has_formula(const Layout& layout) const override {
    return steps.size() == 1 && !steps[0].normalizes && suits_programs(steps[0].act.kind) &&
           is_fusable(layout.scalar_type()) && c10::IntArrayRef(ingredients[0].geometry.sizes) == layout.sizes();
  }

  Symbol formula(ProgramWriter& program, c10::ArrayRef<Symbol> inputs, const Layout& layout) const override {
    return program.apply(Op::Activate, inputs, layout.scalar_type(), steps[0].act.kind);
  }

  std::vector<Step> steps;
};

Stages Stages::normalizing(const Layout& layout, const Shape& shape, Ingredient x, const Tensor& constants) {
  Stages made;
  made.steps_.push_back({layout, shape});
  made.ingredients_.push_back(std::move(x));
  made.ingredients_.push_back(Ingredient::owned(constants));
  return made;
}

Stages Stages::reading(const Layout& layout, const Tensor& operand, Ingredient itself) {
  if (itself.is_lost() && !itself.is_unreliable()) return {};
  const LedgerLock lock;
  const Cell* cell = itself.is_followed ? itself.cell.get() : nullptr;
  const auto* fused = cell ? dynamic_cast<const Fused*>(cell->recipe.get()) : nullptr;
  // Reading a few more kept tensors costs less than a pass of its own. Rebuilding their ingredients again would not.
  const auto is_rebuilt = [](const Ingredient& each) { return each.is_followed; };
  // Under a budget, a tensor that others read too may be the one that stays in memory.
  const bool is_shared = cell && cell->is_budgeted() && (cell->is_read_by_node() || cell->standing.first_read_after);
  const bool extends = fused && !is_shared && fills_storage(operand) && layout.matches(operand) &&
                       cell->output->layout.scalar_type() == layout.scalar_type() &&
                       (cell->form() != Cell::Form::Dropped ||
                        std::none_of(fused->ingredients.begin(), fused->ingredients.end(), is_rebuilt));
  Stages made;
  made.operand_.emplace(layout, std::move(itself));
  if (extends) {
    made.steps_ = fused->steps;
    made.ingredients_ = fused->ingredients;
  } else {
    made.start_from_operand();
  }
  return made;
}

bool Stages::are_on(const Tensor& tensor) {
  const LedgerLock lock;
  const auto cell = Cell::on(tensor);
  return cell && dynamic_cast<const Fused*>(cell->recipe.get());
}

void Stages::start_from_operand() {
  if (!operand_) return;
  steps_.assign(1, {std::move(operand_->first)});
  ingredients_.clear();
  ingredients_.push_back(std::move(operand_->second));
  operand_.reset();
}

std::optional<Shape> Stages::shape() const {
  const auto found = std::find_if(steps_.begin(), steps_.end(), [](const Step& step) { return step.normalizes; });
  return found == steps_.end() ? std::nullopt : found->normalizes;
}

Stages Stages::then(const Activation& act) && {
  if (act.kind == Act::None || !*this) return std::move(*this);
  if (steps_.back().act.kind != Act::None) start_from_operand();
  if (steps_.back().act.kind != Act::None) return {};
  steps_.back().act = act;
  operand_.reset();
  return std::move(*this);
}

Stages Stages::plus(Stages other) && {
  if (!*this || !other) return {};
  const auto mine = shape(), theirs = other.shape();
  const auto fields = [](const Shape& s) { return std::tie(s.channels, s.inner, s.samples, s.group); };
  const bool shapes_differ = mine && theirs && fields(*mine) != fields(*theirs);
  if (shapes_differ || (steps_.size() > 1 && other.steps_.size() > 1)) other.start_from_operand();
  if (steps_.size() + other.steps_.size() > kMaxStages) return {};

  // Addition commutes, so either may go last, as long as it is a single step. A step with no activation is better
  // there, since it leaves room for an activation after the sum.
  enum Fitness { kChain, kActivated, kBare, kNormalized };
  const auto fitness = [](const Stages& stages) {
    if (stages.steps_.size() > 1) return kChain;
    const Step& step = stages.steps_.front();
    if (step.act.kind != Act::None) return kActivated;
    return step.normalizes ? kNormalized : kBare;
  };
  const bool mine_last = fitness(*this) >= fitness(other);
  Stages &term = mine_last ? *this : other, &sum = mine_last ? other : *this;
  Step& last = sum.steps_.emplace_back(std::move(term.steps_.front()));
  last.activate_first = last.act.kind != Act::None;
  std::move(term.ingredients_.begin(), term.ingredients_.end(), std::back_inserter(sum.ingredients_));
  sum.operand_.reset();
  return std::move(sum);
}

std::shared_ptr<Recipe> Stages::finish() && {
  if (!*this) return nullptr;
  auto recipe = std::make_shared<Fused>();
  const Layout& layout = steps_.front().layout;
  recipe->work.moved = double(steps_.size() + 1) * layout.numel() * c10::elementSize(layout.scalar_type());
  recipe->steps = std::move(steps_);
  recipe->ingredients = std::move(ingredients_);
  return recipe;
}

}  // namespace safe_ops::recompute
