#include "late_reads.h"

#include <ATen/record_function.h>
#include <torch/csrc/autograd/engine.h>

#include "../launch/devices.h"
#include "claim.h"
#include "holders.h"
#include "scope.h"

namespace safe_ops::saved {
namespace {

constexpr uint32_t kCallsBetweenSweeps = 256;

struct Outer final : at::ObserverContext {
  const Running running = this_thread().running;
};

Reader current_reader(int backward) {
  if (scope_has(&Scope::replay)) return Reader::Replay;
  const Running& running = this_thread().running;
  return running.backward == backward ? running.node : Reader::Hook;
}

// Operators such as zeros_like, new_zeros and type_as take a tensor only for its shape or dtype.
bool reads_no_values(std::string_view name) {
  const auto ends_with = [&](std::string_view end) {
    return name.size() >= end.size() && name.substr(name.size() - end.size()) == end;
  };
  return ends_with("_like") || ends_with("_as") || name.find("::new_") != name.npos;
}

void check_read(const at::Tensor& tensor, const compat::Node& node, Reader reader, const char* op) {
  if (!tensor.defined() || !is_ordinary(tensor) || tensor.numel() == 0) return;
  const int backward = torch::autograd::get_current_graph_task_id();
  Lock held = lock_barriers();
  const Barrier* barrier = Barrier::find(storage_of(tensor));
  if (!barrier) return;
  auto writes = Claim::written_after(*barrier, {node.sequence_nr(), node.thread_id(), backward});
  // A built-in node reads only what it saved, and autograd has checked the version of that.
  const auto was_checked = [&](const Claim* write) { return write->shares_counter_with(tensor); };
  if (reader == Reader::BuiltinNode)
    writes.erase(std::remove_if(writes.begin(), writes.end(), was_checked), writes.end());
  // A module's backward hook runs on an old node, but may well want the output that its forward hook has kept since.
  if (writes.empty() || (reader == Reader::Hook && has_holders(*barrier, writes.front()->access().sequence))) return;
  std::vector<std::weak_ptr<Claim>> claims;
  for (Claim* write : writes) claims.push_back(write->weak_from_this());
  held.unlock();  // a Python node takes the GIL for its name

  const std::string message = c10::str(
      "one of the variables needed for gradient computation has been modified by an inplace operation, and safe_ops "
      "could not keep its values: ",
      op, " read a ", tensor.toString(), " ", tensor.sizes(), " during ", node.name(),
      reader == Reader::BuiltinNode
          ? ", which saved it as an alias with a version of its own, as `.data` gives. Use detach() instead, or run "
            "the forward pass under safe_ops.guard()."
          : ", but autograd had not saved it. It is an attribute of a Function's ctx, or a hook or a checkpoint has "
            "captured "
            "it. Use ctx.save_for_backward, pass it to the checkpoint by position, or clone it before the write.");
  bool is_due = false;
  for (const auto& weak : claims) {
    const auto claim = weak.lock();
    const Lock again = lock_barriers();
    is_due = (claim && claim->note_late_read(message)) || is_due;
  }
  if (!is_due || std::exchange(this_thread().reported_backward, backward) == backward) return;
  // An observer's exceptions are swallowed, so the error has to wait for the end of the pass.
  torch::autograd::Engine::get_default_engine().queue_callback([message] { TORCH_CHECK(false, message); });
}

// A custom Function may return what it has overwritten as a gradient, which older nodes are then meant to read. They
// get a copy, so that any read of that memory is still known for a late one.
struct CopyGradients final : torch::autograd::FunctionPostHook {
  using Tensors = torch::autograd::variable_list;

  Tensors operator()(const Tensors& gradients, const Tensors&) override {
    Tensors results = gradients;
    for (at::Tensor& gradient : results) {
      if (gradient.defined() && is_ordinary(gradient) && is_overwritten(gradient)) gradient = gradient.clone();
    }
    return results;
  }

  static bool is_overwritten(const at::Tensor& tensor) {
    const Lock held = lock_barriers();
    const Barrier* barrier = Barrier::find(storage_of(tensor));
    return barrier && !barrier->accessed.empty() && Claim::any_written_since(*barrier, 0);
  }

  // The engine looks for hooks just after it has opened this span.
  static void add_before(std::string_view span, compat::Node& node) {
    if (span.rfind("autograd::engine::evaluate_function", 0) != 0 || !compat::is_custom_function(node)) return;
    const auto is_ours = [](const auto& hook) { return dynamic_cast<CopyGradients*>(hook.get()); };
    if (std::none_of(node.post_hooks().begin(), node.post_hooks().end(), is_ours))
      node.add_post_hook(std::make_unique<CopyGradients>());
  }
};

std::unique_ptr<at::ObserverContext> before(const at::RecordFunction& call) {
  const int backward = torch::autograd::get_current_graph_task_id();
  const compat::NodePtr node = backward < 0 ? nullptr : torch::autograd::get_current_node();
  if (++this_thread().observed_calls % kCallsBetweenSweeps == 0) Claim::sweep();
  if (!node) return nullptr;
  if (call.scope() == at::RecordScope::BACKWARD_FUNCTION) {
    auto outer = std::make_unique<Outer>();
    this_thread().running = {backward,
                             compat::is_custom_function(*node) ? Reader::CustomFunction : Reader::BuiltinNode};
    return outer;
  }
  CopyGradients::add_before(call.name(), *node);
  const Reader reader = current_reader(backward);
  if (reads_no_values(call.name())) return nullptr;
  // The views that a kernel takes for itself have version counters of their own.
  if (reader == Reader::BuiltinNode && c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutogradFunctionality))
    return nullptr;
  for (const c10::IValue& input : call.inputs()) {
    if (input.isTensor()) check_read(input.toTensor(), *node, reader, call.name());
    if (!input.isList()) continue;
    for (const c10::IValue& item : input.toListRef()) {
      if (item.isTensor()) check_read(item.toTensor(), *node, reader, call.name());
    }
  }
  return nullptr;
}

void after(const at::RecordFunction&, at::ObserverContext* context) {
  if (context) this_thread().running = static_cast<Outer*>(context)->running;
}

}  // namespace

void count_accessed_claims(int change) {
  static int64_t count = 0;
  static at::CallbackHandle observer;
  if (count == 0) {
    observer = at::addGlobalCallback(at::RecordFunctionCallback(before, after)
                                         .needsInputs(true)
                                         .scopes({at::RecordScope::FUNCTION, at::RecordScope::BACKWARD_FUNCTION}));
  }
  count += change;
  if (count == 0) at::removeCallback(observer);
}

}  // namespace safe_ops::saved
