#include "sparing.h"

#include <ATen/record_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <map>

#include "../launch/devices.h"
#include "../saved/geometry.h"
#include "../saved/scope.h"
#include "journal.h"

namespace safe_ops::autograd {

// The saved tensors of the running backward pass, by storage, each as a node and an index.
struct Savers {
  int backward;
  using Index = std::multimap<std::pair<const c10::StorageImpl*, uint64_t>, std::pair<torch::autograd::Node*, size_t>>;
  Index stale;    // those that fail their version check, by the version that they expect
  Index current;  // the others, by their node's sequence number
};

namespace {

using at::Tensor;
using saved::root_of;
using torch::autograd::Node;
using torch::autograd::SavedVariable;
using torch::autograd::variable_list;

bool may_be_saved(const Tensor& target, int64_t borrowed) {
  const int views = target.is_view() ? 1 : 0;
  return compat::native_references(target.unsafeGetTensorImpl()) > borrowed ||
         (views && compat::native_references(root_of(target).unsafeGetTensorImpl()) > views) ||
         saved::owners_of(saved::storage_of(target)) > 1 + views;
}

// Listing them takes Python and a walk over the graph, so it is done once a pass.
const Savers& savers() {
  auto& latest = saved::this_thread().savers;
  if (!latest || latest->backward != torch::autograd::get_current_graph_task_id()) {
    Savers found{torch::autograd::get_current_graph_task_id()};
    for (Node* node : *torch::autograd::get_current_graph_task_nodes_in_graph()) {
      const auto variables = saved::host.saved_variables_of(*node);
      for (size_t i = 0; i < variables.size(); ++i) {
        const Tensor& data = compat::saved_data(*variables[i]);
        const uint32_t expected = compat::saved_version(*variables[i]);
        if (!data.defined() || !is_ordinary(data)) continue;
        const bool is_stale = data._version() != expected;
        (is_stale ? found.stale : found.current)
            .insert({{saved::storage_of(data), is_stale ? expected : node->sequence_nr()}, {node, i}});
      }
    }
    latest = std::make_shared<Savers>(std::move(found));
  }
  return *latest;
}

std::vector<SavedVariable*> saved_between(const Savers::Index& index, const c10::StorageImpl* storage, uint64_t begin,
                                          uint64_t end) {
  std::vector<SavedVariable*> found;
  for (auto each = index.lower_bound({storage, begin}); each != index.end() && each->first < std::pair(storage, end);
       ++each) {
    const auto [node, place] = each->second;
    const auto variables = saved::host.saved_variables_of(*node);
    if (place >= variables.size()) continue;
    const Tensor& data = compat::saved_data(*variables[place]);
    if (data.defined() && saved::storage_of(data) == storage) found.push_back(variables[place]);
  }
  return found;
}

}  // namespace

// What the spared writes to one storage share. Its barrier leads to it.
class Spared {
 public:
  static std::shared_ptr<Spared> find(const Tensor& tensor) {
    const saved::Lock held = saved::lock_barriers();
    const saved::Barrier* barrier = saved::Barrier::find(saved::storage_of(tensor));
    return barrier ? std::static_pointer_cast<Spared>(barrier->spared.lock()) : nullptr;
  }

  static std::shared_ptr<Spared> open(const Tensor& tensor) {
    if (auto found = find(tensor)) return found;
    auto spared = std::make_shared<Spared>();
    const saved::Lock held = saved::lock_barriers();
    spared->barrier_ = saved::Barrier::acquire(tensor);
    spared->barrier_->spared = spared;
    return spared;
  }

  ~Spared() {
    saved::Lock held = saved::lock_barriers();
    barrier_->release(held);
  }

  std::shared_ptr<Journal> journal_for(const Tensor& target) {
    auto journal = latest_.lock();
    if (journal && journal->continues_with(target)) return journal;
    latest_ = journal = std::make_shared<Journal>(root_of(target), journal ? journal->earlier() + 1 : 0);
    return journal;
  }

  // A saved input is the user's own tensor, so it follows a later t_() or unsqueeze_().
  void remember_geometry(const Tensor& tensor) {
    reshaped_.try_emplace({tensor.unsafeGetTensorImpl(), tensor._version()}, tensor.getIntrusivePtr(), tensor);
  }

  at::TensorGeometry geometry_at(uint32_t version, const Tensor& tensor) const {
    const auto next = reshaped_.lower_bound({tensor.unsafeGetTensorImpl(), version});
    const bool changed = next != reshaped_.end() && next->first.first == tensor.unsafeGetTensorImpl();
    return changed ? next->second.second : at::TensorGeometry(tensor);
  }

  const c10::StorageImpl* storage() const { return &barrier_->storage(); }

  uint64_t latest_write = 0;  // the sequence number of its node
  std::mutex mutex;           // for the members above, and for the journals

 private:
  saved::Barrier* barrier_ = nullptr;
  std::weak_ptr<Journal> latest_;
  // By tensor and version. The weak reference keeps the address from being used again.
  std::map<std::pair<const c10::TensorImpl*, uint32_t>, std::pair<saved::WeakTensor, at::TensorGeometry>> reshaped_;
};

// Runs before the writer's node, and so before every node that was recorded earlier. It holds no node, since freeing
// a long graph through such references would overflow the stack.
class SparingHook final : public torch::autograd::FunctionPreHook {
 public:
  explicit SparingHook(const Tensor& target)
      : spared_(Spared::open(target)),
        root_(root_of(target).getIntrusivePtr()),
        counter_(target.unsafeGetTensorImpl()->version_counter()),
        version_(target._version()) {
    const std::lock_guard<std::mutex> lock(spared_->mutex);
    journal_ = spared_->journal_for(target);
    entry_ = journal_->open_entry(target);
  }

  void note_write(const Tensor& target, const Node* writer) {
    const std::lock_guard<std::mutex> lock(spared_->mutex);
    journal_->close_entry(target);
    writer_ = writer;
    previous_write_ = std::exchange(spared_->latest_write, writer->sequence_nr());
  }

  variable_list operator()(const variable_list& gradients) override {
    if (!journal_ || !torch::autograd::get_current_graph_task_nodes_in_graph()) return gradients;
    const auto stale = saved_between(savers().stale, spared_->storage(), version_, version_ + uint64_t(1));
    for (SavedVariable* saver : stale) spare(*saver);
    // An alias with a version counter of its own, as `.data` gives, has been overwritten just as much.
    for (SavedVariable* saver :
         saved_between(savers().current, spared_->storage(), previous_write_, writer_->sequence_nr())) {
      TORCH_CHECK(spare_alias(*saver) || stale.empty(),
                  "one of the variables needed for gradient computation has been modified by an inplace operation, and "
                  "safe_ops could not keep the values of an alias of it. Run the forward pass under safe_ops.guard().");
    }
    if (!torch::autograd::get_current_graph_task_keep_graph()) journal_.reset();
    return gradients;
  }

 private:
  void spare(SavedVariable& saver) const {
    Tensor& data = compat::saved_data(saver);
    if (data.requires_grad() && root_of(data).unsafeGetTensorImpl() != root_._unsafe_get_target()) return;
    const at::DisableRecordFunctionGuard unobserved;
    std::unique_lock<std::mutex> lock(spared_->mutex);
    const at::TensorGeometry geometry = spared_->geometry_at(version_, data);
    const Tensor values = journal_->restore(entry_, geometry, data);
    lock.unlock();
    if (values.defined()) replace(saver, values, history_before(data, geometry));
  }

  bool spare_alias(SavedVariable& saver) const {
    Tensor& data = compat::saved_data(saver);
    if (compat::same_counter(counter_, data.unsafeGetTensorImpl()->version_counter())) return true;
    const at::DisableRecordFunctionGuard unobserved;
    const Tensor live = saved::Geometry::of(data).in(data.storage(), counter_);
    std::unique_lock<std::mutex> lock(spared_->mutex);
    const Tensor values = journal_->restore(entry_, at::TensorGeometry(data), live);
    lock.unlock();
    if (!values.defined()) return false;
    replace(saver, values, torch::autograd::impl::gradient_edge(data));
    return true;
  }

  static void replace(SavedVariable& saver, const Tensor& values, const torch::autograd::Edge& history) {
    Tensor& data = compat::saved_data(saver);
    data = history.is_valid() ? torch::autograd::make_variable(values, history) : saved::alias_of(values);
    compat::saved_version(saver) = data._version();
  }

  // A saved input carries its history, which double backward needs as it was before the write.
  torch::autograd::Edge history_before(const Tensor& data, const at::TensorGeometry& geometry) const {
    if (!data.requires_grad()) return {};
    const auto* view = torch::autograd::impl::get_view_autograd_meta(data);
    if (!view || !view->has_bw_view()) return writer_->next_edge(0);
    // A view's history is derived again only when it is next used. That of a custom Function's view never is.
    if (view->get_attr_version() == version_ || view->get_creation_meta() != torch::autograd::CreationMeta::DEFAULT) {
      return {view->grad_fn_, view->output_nr_};
    }
    if (!writer_->next_edge(0).is_valid()) return {};
    const at::AutoGradMode recording(true);
    const at::TensorGeometry& root = journal_->root();
    const Tensor whole = saved::alias_of(data).as_strided(root.sizes(), root.strides(), root.storage_offset());
    const Tensor earlier = torch::autograd::make_variable(whole, writer_->next_edge(0));
    return torch::autograd::impl::gradient_edge(
        earlier.as_strided(geometry.sizes(), geometry.strides(), geometry.storage_offset()));
  }

  std::shared_ptr<Spared> spared_;
  saved::WeakTensor root_;
  c10::VariableVersion counter_;
  uint32_t version_;
  uint64_t previous_write_ = 0;
  std::shared_ptr<Journal> journal_;
  size_t entry_ = 0;
  const Node* writer_ = nullptr;  // which owns this hook, and whose edge 0 is the tensor's earlier history
};

Sparing::Sparing() = default;
Sparing::~Sparing() = default;

void Sparing::prepare(const Tensor& target, int64_t borrowed) {
  // Other hooks hold what they were given out of our sight, and PyTorch checks no version under them.
  if (saved::under_other_hooks() || !may_be_saved(target, borrowed)) return;
  const Tensor& root = root_of(target);
  if (is_ordinary(root) && root.is_non_overlapping_and_dense()) hook_ = std::make_unique<SparingHook>(target);
}

void Sparing::attach(const Tensor& target) {
  if (!hook_) return;
  Node& writer = *root_of(target).grad_fn();
  hook_->note_write(target, &writer);
  writer.add_pre_hook(std::move(hook_));
}

void Sparing::before_reshape(const Tensor& tensor) {
  if (const auto spared = Spared::find(tensor)) {
    const std::lock_guard<std::mutex> lock(spared->mutex);
    spared->remember_geometry(tensor);
  }
}

}  // namespace safe_ops::autograd
