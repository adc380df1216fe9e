#include "deferral.h"

#include <ATen/SequenceNumber.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <c10/core/AutogradState.h>

#include <set>

#include "../saved/scope.h"
#include "ledger.h"
#include "replay.h"

namespace safe_ops::recompute {
namespace {

// The ledgers' lock guards these. A wide tensor is a large one that an expansion has made, and that did fit. What is
// made from it row by row may yet be deferred: in backward, and outside any scope, as a trainer's loss is.
auto& deferred_sizes = *new std::multimap<int64_t, uint64_t>;  // each with the number of the first node after it
auto& wide_sizes = *new std::set<int64_t>;                     // since the last backward pass
auto& wide = *new std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>>;
std::atomic<bool> has_any{false};

void note_change() {
  wide.erase(std::remove_if(wide.begin(), wide.end(), [](const auto& each) { return each.expired(); }), wide.end());
  has_any = !wide.empty() || !wide_sizes.empty() || !deferred_sizes.empty();
}

bool is_wide(const Tensor& tensor) {
  return std::any_of(wide.begin(), wide.end(),
                     [&](const auto& each) { return each._unsafe_get_target() == saved::storage_of(tensor); });
}

// What the wide tensors take from the room for an operator.
struct Crowd {
  int64_t staying = 0;  // saved, but the model still holds them or they have no recipe
  int64_t beside = 0;   // the model holds them for a later operator, whose gradient will need room too
};

Crowd crowd_on(c10::Device device, c10::ArrayRef<Tensor> arguments) {
  Crowd crowd;
  for (const auto& weak : wide) {
    const auto storage = weak.lock();
    if (!storage || storage->device() != device) continue;
    const auto cell = std::static_pointer_cast<Cell>(saved::Seal::note_on(storage.get()));
    const auto is_this = [&](const Tensor& each) { return saved::storage_of(each) == storage.get(); };
    const bool is_held = saved::owners_of(storage.get()) > 1;
    if (is_held || !cell || !cell->recipe) crowd.staying += saved::activation_bytes_held(storage.get());
    if (is_held && std::none_of(arguments.begin(), arguments.end(), is_this)) crowd.beside += storage->nbytes();
  }
  return crowd;
}

// Other libraries' kernels take pointers to the tensors that they make, inside custom Functions. The forward of one
// runs with forward gradients off.
bool is_in_plain_code(const compat::NodePtr& running) {
  if (is_intercepted() || c10::InferenceMode::is_enabled() || saved::this_thread().in_ruled_operator) return false;
  if (running) return !c10::GradMode::is_enabled() && !compat::is_custom_function(*running);
  return c10::AutogradState::get_tls_state().get_fw_grad_mode() && !saved::under_other_hooks();
}

enum class Verdict { Run, RunAsWide, Defer };

Verdict judge(Growth growth, const Forecast& result, c10::ArrayRef<Tensor> tensors, c10::Device device,
              const compat::NodePtr& running) {
  const bool in_backward = bool(running);
  const bool in_scope = !in_backward && Budget::applies_to(device);
  // It will stand beside its gradient, and beside what is kept to compute the next gradient.
  Demand demand{result.bytes, /*copies=*/in_backward ? 1.25 : growth == Growth::Curved ? 3 : 2};
  int64_t unseen = 0;
  bool continues = growth == Growth::Linear || growth == Growth::Curved;
  const LedgerLock lock;
  note_change();
  if (in_backward && result.expands && DeferredSize::has(result.elements, running->sequence_nr()))
    return Verdict::Defer;
  for (const Tensor& tensor : tensors) {
    const int64_t elements = distinct_elements(tensor), bytes = elements * tensor.itemsize();
    if (!in_backward && !policy::expands(result.elements, elements)) continues = continues && is_wide(tensor);
    if (may_change_unseen(tensor)) unseen += bytes;  // it would be copied
    if (growth == Growth::Product && tensor.requires_grad()) demand.gradients += bytes;
  }
  const bool may_go = in_backward      ? (result.expands || continues) && wide_sizes.count(result.elements)
                      : result.expands ? in_scope
                                       : continues;
  if (!may_go || 2 * unseen > result.bytes) return Verdict::Run;
  Room& room = Ledger::of(device).room;
  const Crowd crowd = crowd_on(device, tensors);
  if (!in_backward) demand.gradients += crowd.beside;
  if (room.lacks(demand, crowd.staying, in_scope)) return Verdict::Defer;
  return room.note_if_wide(result.bytes) ? Verdict::RunAsWide : Verdict::Run;
}

// The first tensor becomes a deferred one, so that the call reaches Python.
void defer(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const at::AutoDispatchBelowADInplaceOrView unrecorded;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const auto first = stack.end() - op.schema().arguments().size();
  const auto seed = std::find_if(first, stack.end(),
                                 [](const c10::IValue& each) { return is_given(each) && each.toTensor().dim() > 0; });
  if (op.operator_name().name == "aten::zeros") {
    const auto like = at::empty({1}, first[1].toOptional<c10::ScalarType>(), {}, first[3].toOptional<c10::Device>(),
                                std::nullopt, std::nullopt);
    const Tensor zeros = saved::host.seed(like).new_zeros(first[0].toDimVector());
    stack.erase(first, stack.end());
    return stack.push_back(zeros);
  }
  c10::IValue& replaced = seed == stack.end() ? *first : *seed;
  replaced = saved::host.seed(replaced.toTensor());
  op.callBoxed(stack);
}

}  // namespace

DeferredSize::DeferredSize(int64_t elements) {
  const LedgerLock lock;
  entry_ = deferred_sizes.emplace(elements, 0);
  note_read();
  note_change();
}

DeferredSize::~DeferredSize() {
  const LedgerLock lock;
  deferred_sizes.erase(entry_);
  note_change();
}

void DeferredSize::note_read() {
  const LedgerLock lock;
  entry_->second = at::sequence_number::peek();
}

bool DeferredSize::has(int64_t elements, uint64_t sequence) {
  const LedgerLock lock;
  const auto [first, last] = deferred_sizes.equal_range(elements);
  return std::any_of(first, last, [&](const auto& each) { return sequence < each.second; });
}

bool may_defer() {
  return Budget::is_in_use() && can_defer &&
         (has_any.load(std::memory_order_relaxed) || saved::scope_has(&saved::Scope::budget));
}

bool may_defer_gradient(int64_t elements, uint64_t sequence) {
  return may_defer() && (DeferredSize::has(elements, sequence) || (LedgerLock(), wide_sizes.count(elements)));
}

void defer_or_run(Growth growth, const c10::OperatorHandle& op, torch::jit::Stack& stack,
                  c10::function_ref<void()> run) {
  const auto running = torch::autograd::get_current_node();
  if (!is_in_plain_code(running) || (growth == Growth::Spread && !running)) return run();
  const auto arguments = torch::jit::last(stack, op.schema().arguments().size());
  // No reference to a tensor may outlive this block, since recipes go by use counts.
  const auto choose = [&] {
    c10::SmallVector<Tensor, 4> tensors;
    std::optional<c10::Device> device;
    for (const c10::IValue& argument : arguments) {
      if (argument.isDevice()) device = argument.toDevice();
      if (!is_given(argument)) continue;
      const Tensor& tensor = argument.toTensor();
      if (!is_ordinary(tensor) || tensor._fw_grad(0).defined()) return Verdict::Run;
      if (!device || device->is_cpu()) device = tensor.device();
      if (tensor.dim() > 0) tensors.push_back(tensor);
    }
    const Forecast result = forecast(growth, op, arguments);
    if (!device || !(device->is_cpu() || device->is_cuda()) || result.bytes < smallest_deferred) return Verdict::Run;
    return judge(growth, result, tensors, *device, running);
  };
  const Verdict verdict = choose();
  if (verdict == Verdict::Defer) {
    (LedgerLock(), ++Budget::totals.deferred);
    return defer(op, stack);
  }
  run();
  if (verdict == Verdict::Run || !is_ordinary(stack.back().toTensor())) return;
  const LedgerLock lock;
  if (!running && c10::GradMode::is_enabled()) wide_sizes.insert(stack.back().toTensor().numel());
  wide.push_back(stack.back().toTensor().storage().getWeakStorageImpl());
  note_change();
}

void forget_wide_sizes() {
  const LedgerLock lock;
  wide_sizes.clear();
  note_change();
}

bool is_too_large(c10::Device device, int64_t bytes) {
  const LedgerLock lock;
  return bytes >= smallest_deferred && Ledger::of(device).room.lacks({bytes, /*copies=*/2}, 0, /*in_scope=*/false);
}

}  // namespace safe_ops::recompute
