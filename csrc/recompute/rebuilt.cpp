#include "rebuilt.h"

#include <ATen/record_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <numeric>

#include "../saved/direct.h"
#include "../saved/streams.h"
#include "policy.h"

namespace safe_ops::recompute {
namespace {

Tensor bytes_of(const Tensor& whole) {
  return saved::flat(whole, whole.nbytes(), at::kByte);
}

}  // namespace

// One rebuild. Each part is computed once, however many read it, and is freed after the last of them.
class Rebuilt::Pass {
 public:
  static Tensor run(Rebuilt& root) {
    const saved::DirectDispatch direct;
    Pass pass;
    pass.count_readers(root);
    return pass.read(root, /*references=*/0);
  }

 private:
  struct Entry {
    Rebuilt* part;
    std::shared_ptr<saved::Watch> cache;
    int64_t readers = 0, served = 0;
    Tensor values;
  };

  Entry* find(const Rebuilt& part) {
    const auto found = std::find_if(entries_.begin(), entries_.end(), [&](const Entry& e) { return e.part == &part; });
    return found == entries_.end() ? nullptr : &*found;
  }

  void count_readers(Rebuilt& part) {
    if (Entry* known = find(part)) return void(++known->readers);
    entries_.push_back({&part, part.cached(), 1});
    Entry& entry = entries_.back();
    // If the model still holds the tensor, a rebuild would only put a second one beside it.
    if (!entry.cache && !verifying && torch::autograd::get_current_graph_task_id() >= 0)
      entry.values = part.tag_->tensor();
    if (entry.cache || entry.values.defined()) return;
    for (const Input& input : part.inputs_) {
      if (input.part) count_readers(*input.part);
    }
  }

  // `references` counts all that hold the part. Those beyond this pass's readers will want it again. It is 0 for a part
  // that is not to be cached for them.
  Tensor read(Rebuilt& part, int64_t references) {
    Entry& entry = *find(part);
    if (entry.cache) return entry.cache->get();
    if (!entry.values.defined()) {
      std::vector<Tensor> inputs = read_inputs(part);
      entry.values = part.compute(inputs);
      if (references > entry.readers && has_room_for(entry.values.nbytes())) part.set_cache(entry.values);
    }
    return ++entry.served == entry.readers ? std::move(entry.values) : entry.values;
  }

  // The longest chain goes first, so that no other input waits in memory meanwhile.
  std::vector<Tensor> read_inputs(const Rebuilt& whole) {
    const std::vector<Input>& inputs = whole.inputs_;
    const auto length = [&](size_t i) { return inputs[i].part ? inputs[i].part->work_.moved : 0; };
    c10::SmallVector<size_t, 8> order(inputs.size());
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](size_t a, size_t b) { return length(a) > length(b); });
    std::vector<Tensor> values(inputs.size());
    for (const size_t i : order) {
      const auto& [kept, part] = inputs[i];
      if (kept) {
        values[i] = kept->peek();
        continue;
      }
      // Caching a pooling's input would take more than dropping its output has saved. Casts come several in a row.
      const Recipe& recipe = *whole.tag_->recipe;
      const bool may_wait = part->tag_->bytes() <= whole.tag_->bytes() || recipe.only_casts;
      values[i] = recipe.ingredients[i].geometry.in(read(*part, may_wait ? part.use_count() : 0));
    }
    return values;
  }

  c10::SmallVector<Entry, 4> entries_;
};

class Rebuilt::Consumer final : public Value {
 public:
  Consumer(std::shared_ptr<Rebuilt> whole, const Tensor& view)
      : whole_(std::move(whole)), geometry_(saved::Geometry::of(view)) {}

  Tensor get() override {
    const std::lock_guard<std::mutex> own(mutex_);
    if (!whole_) return last_->get();
    const Tensor values = Pass::run(*whole_);
    std::unique_lock<std::mutex> lock(whole_->mutex_);
    const bool others_wait = ++whole_->served_ % whole_->consumers_ != 0;
    lock.unlock();
    const bool frees_graph =
        torch::autograd::get_current_graph_task_id() >= 0 && !torch::autograd::get_current_graph_task_keep_graph();
    if (frees_graph && whole_.use_count() == 1) {
      // The ingredients can go before the node makes its gradients. What it has been given is its own business.
      last_ = saved::Watch::make(geometry_.in(values));
      last_->retire();
      whole_.reset();
    } else {
      whole_->set_cache(others_wait ? values : Tensor());
    }
    return geometry_.in(values);
  }

  Tensor peek() override {
    const std::lock_guard<std::mutex> own(mutex_);
    if (!whole_) return last_->get();
    const Tensor values = Pass::run(*whole_);
    if (has_room_for(values.nbytes())) whole_->set_cache(values);
    return geometry_.in(values);
  }

 private:
  std::mutex mutex_;
  std::shared_ptr<Rebuilt> whole_;
  std::shared_ptr<saved::Watch> last_;  // in its place, for a node that unpacks twice
  const saved::Geometry geometry_;
};

Rebuilt::Rebuilt(const Tag& tag, std::vector<Input> inputs)
    : tag_(tag.shared_from_this()), inputs_(std::move(inputs)), work_(tag.recipe->work) {
  for (auto input = inputs_.begin(); input != inputs_.end(); ++input) {
    const auto is_same = [&](const Input& earlier) { return earlier.part == input->part; };
    if (input->part && std::none_of(inputs_.begin(), input, is_same)) work_ += input->part->work_;
  }
  if (!tag.recipe->only_casts) return;
  if (inputs_[0].part) parameter_ = inputs_[0].part->parameter_;
  if (tag.recipe->ingredients[0].origin == Ingredient::Origin::Parameter)
    parameter_ = std::dynamic_pointer_cast<saved::Watch>(inputs_[0].kept);
}

std::shared_ptr<Value> Rebuilt::add_consumer(std::shared_ptr<Rebuilt> rebuilt, const Tensor& view) {
  Tensor original;
  if (const Tensor whole = verifying ? rebuilt->tag_->tensor() : Tensor(); whole.defined()) {
    const saved::DirectDispatch direct;
    original = bytes_of(whole).clone();
  }
  {
    const std::lock_guard<std::mutex> lock(rebuilt->mutex_);
    ++rebuilt->consumers_;
    if (original.defined()) std::swap(rebuilt->original_, original);
  }
  count(Event::Used);
  return std::make_shared<Consumer>(std::move(rebuilt), view);
}

// Another stream computes its own, so that neither has to wait for the other.
std::shared_ptr<saved::Watch> Rebuilt::cached() {
  const auto stream = saved::current_stream(tag_->layout.device());
  const std::lock_guard<std::mutex> lock(mutex_);
  return cached_on_ == stream ? cache_ : nullptr;
}

void Rebuilt::set_cache(const Tensor& values) {
  if (values.defined() && cached()) return;
  auto watch =
      values.defined() ? saved::Watch::make_exact(values) : nullptr;  // what it replaces is freed after the lock
  const auto stream = saved::current_stream(tag_->layout.device());
  const std::lock_guard<std::mutex> lock(mutex_);
  cache_.swap(watch);
  cached_on_ = stream;
}

Tensor Rebuilt::compute(std::vector<Tensor>& inputs) {
  RECORD_FUNCTION("safe_ops::rebuild", c10::ArrayRef<const c10::IValue>());
  count(Event::Rebuilt);
  if (const auto stream = saved::current_stream(tag_->layout.device()); stream != tag_->stream) {
    for (const Tensor& input : inputs) {
      if (input.device() == tag_->layout.device()) saved::note_use(input, *stream);
    }
  }
  Tensor values = tag_->recipe->run(inputs, tag_->layout);
  inputs.clear();
  if (!tag_->layout.matches(values) || !fills_storage(values)) values = tag_->layout.empty().copy_(values);

  std::unique_lock<std::mutex> lock(mutex_);
  const Tensor original = original_;
  lock.unlock();
  if (original.defined()) {
    TORCH_CHECK(bytes_of(values).equal(original), "safe_ops: a ", values.toString(), " ", values.sizes(), " that ",
                tag_->recipe->name(), " has rebuilt differs from the one in the forward pass.");
    count(Event::Verified);
  }
  return values;
}

}  // namespace safe_ops::recompute
