#include "recipe.h"

#include <ATen/record_function.h>

namespace safe_ops::saved {

// A recipe that consumers have saved. It is rebuilt for the first of them, and dropped after the last.
class Rebuilt final : public Value {
 public:
  // Null if an ingredient is gone.
  static std::shared_ptr<Rebuilt> make(const Layout& layout, const Recipe& recipe) {
    auto rebuilt = std::make_shared<Rebuilt>();
    for (const auto& step : recipe.steps_) {
      if (!rebuilt->ingredients_.emplace_back(step.x.lock())) return nullptr;
    }
    rebuilt->layout_ = layout, rebuilt->recipe_ = recipe, rebuilt->cost_ = recipe.cost() + 1;
    return rebuilt;
  }

  void add_consumer() {
    const std::lock_guard<std::mutex> lock(mutex_);
    ++consumers_;
  }

  Tensor get() override {
    Tensor values = peek();
    std::shared_ptr<Watch> dropped;
    const std::lock_guard<std::mutex> lock(mutex_);
    if (++served_ % consumers_ == 0) {
      dropped = std::move(cache_);
    } else if (!cache_) {
      cache_ = Watch::make_exact(values);
    }
    return values;
  }

  Tensor peek() override {
    std::unique_lock<std::mutex> lock(mutex_);
    const std::shared_ptr<Watch> cache = cache_;
    lock.unlock();
    return cache ? cache->get() : compute();
  }

  int cost() const override { return cost_; }

 private:
  Tensor compute() const {
    RECORD_FUNCTION("safe_ops::rebuild", c10::ArrayRef<const c10::IValue>());
    Forward call{layout_.dtype(), layout_.flat()};
    call.stage_count = 0;
    c10::SmallVector<Tensor, kMaxStages> inputs;
    for (size_t i = 0; i < ingredients_.size(); ++i) {
      const Recipe::Step& step = recipe_.steps_[i];
      const void* x = address(inputs.emplace_back(layout_.conform(ingredients_[i]->peek())));
      if (step.constants.defined()) call.shape = layout_.by_channel();
      if (i == 0 && ingredients_.size() > 1 && !step.constants.defined() && step.act.kind == Act::None) {
        call.residual = x;
      } else {
        call.stages[call.stage_count++] = {x, address(step.constants), step.act, step.activate_first};
      }
    }
    Tensor y = layout_.empty();
    call.y = y.mutable_data_ptr();
    Launch(layout_.device()).forward(call);
    return y;
  }

  Layout layout_;
  Recipe recipe_;
  std::vector<std::shared_ptr<Value>> ingredients_;
  int cost_ = 0;
  std::mutex mutex_;
  int64_t consumers_ = 0, served_ = 0;
  std::shared_ptr<Watch> cache_;
};

namespace {

class View final : public Value {
 public:
  View(std::shared_ptr<Value> whole, const Tensor& view)
      : whole_(std::move(whole)), sizes_(view.sizes()), strides_(view.strides()), offset_(view.storage_offset()) {}

  Tensor get() override { return whole_->get().as_strided(sizes_, strides_, offset_); }
  Tensor peek() override { return whole_->peek().as_strided(sizes_, strides_, offset_); }
  int cost() const override { return whole_->cost(); }

 private:
  std::shared_ptr<Value> whole_;
  c10::DimVector sizes_, strides_;
  int64_t offset_;
};

std::shared_ptr<Tag> tag_on_storage(const Tensor& tensor) {
  return is_plain(tensor) ? std::static_pointer_cast<Tag>(Seal::note_on(tensor)) : nullptr;
}

}  // namespace

Recipe::Recipe(const std::shared_ptr<Value>& x, Tensor constants) {
  if (x && x->cost() < kMaxStages) steps_.push_back({x, std::move(constants)});
}

Recipe Recipe::of(const Tensor& tensor) {
  if (const auto watch = Watch::find(tensor)) return Recipe(watch);
  const auto tag = Tag::on(tensor);
  return tag ? tag->recipe_ : Recipe();
}

Recipe Recipe::then(const Activation& act) const {
  if (act.kind == Act::None || !*this) return *this;
  if (steps_.back().act.kind != Act::None) return {};
  Recipe longer = *this;
  longer.steps_.back().act = act;
  return longer;
}

Recipe Recipe::plus(const Recipe& other) const {
  if (!*this || !other || cost() + other.cost() > kMaxStages) return {};
  // Addition commutes, so either may go last. One with no activation leaves room for one after the sum.
  const auto rank = [](const Recipe& r) {
    const Step& step = r.steps_.front();
    return r.steps_.size() > 1 ? 0 : step.act.kind != Act::None ? 1 : step.constants.defined() ? 3 : 2;
  };
  const bool mine_last = rank(*this) >= rank(other);
  const Recipe& term = mine_last ? *this : other;
  if (rank(term) == 0) return {};
  Recipe sum = mine_last ? other : *this;
  Step& last = sum.steps_.emplace_back(term.steps_.front());
  last.activate_first = last.act.kind != Act::None;
  return sum;
}

int Recipe::cost() const {
  int total = 0;
  for (const Step& step : steps_) {
    const auto x = step.x.lock();
    total += x ? x->cost() : kMaxStages + 1;
  }
  return total;
}

std::shared_ptr<Tag> Tag::attach(const Tensor& tensor, Recipe recipe) {
  if (tensor.is_view() || tensor.storage_offset() || !tensor.is_non_overlapping_and_dense()) return nullptr;
  auto tag = std::make_shared<Tag>();
  tag->layout_ = Layout::like(tensor);
  tag->recipe_ = std::move(recipe);
  tag->seal_.emplace(tensor, tag);
  return tag;
}

std::shared_ptr<Tag> Tag::on(const Tensor& tensor) {
  auto tag = tag_on_storage(tensor);
  return tag && tag->layout_.matches(tensor) && tensor.storage_offset() == 0 ? tag : nullptr;
}

std::shared_ptr<Value> Tag::substitute(const Tensor& tensor) {
  const auto tag = tag_on_storage(tensor);
  if (!tag || !tag->recipe_ || tensor.scalar_type() != tag->layout_.scalar_type()) return nullptr;
  std::shared_ptr<Rebuilt> rebuilt;
  {
    const std::lock_guard<std::mutex> lock(tag->mutex_);
    rebuilt = tag->rebuilt_.lock();
    if (!rebuilt) tag->rebuilt_ = rebuilt = Rebuilt::make(tag->layout_, tag->recipe_);
  }
  if (!rebuilt) return nullptr;
  rebuilt->add_consumer();
  if (tag->layout_.sizes() == tensor.sizes() && tag->layout_.strides() == tensor.strides()) return rebuilt;
  return std::make_shared<View>(std::move(rebuilt), tensor);
}

}  // namespace safe_ops::saved
