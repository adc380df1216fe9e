// Operators whose nodes save an argument and then read only its shape. They come from torch's derivative formulas.
#include <c10/util/ScopeExit.h>

#include "../autograd/function.h"
#include "in_front.h"
#include "intercept.h"

namespace safe_ops::intercept {
namespace {

// A name stands for all of its overloads, and for its in-place twin. One that the running torch lacks is passed over.
struct Unread {
  std::string_view name, argument;
  std::string_view unless_trained = {};  // the argument whose gradient does read it
};

constexpr Unread kUnread[] = {
    {"convolution", "input", "weight"},
    {"grid_sampler_2d", "input", "grid"},
    {"grid_sampler_3d", "input", "grid"},
    {"cudnn_grid_sampler", "self", "grid"},
    // Pooling.
    {"_adaptive_avg_pool2d", "self"},
    {"_adaptive_avg_pool3d", "self"},
    {"adaptive_max_pool2d", "self"},
    {"adaptive_max_pool3d", "self"},
    {"avg_pool2d", "self"},
    {"avg_pool3d", "self"},
    {"fractional_max_pool2d", "self"},
    {"fractional_max_pool3d", "self"},
    {"max_pool2d_with_indices", "self"},
    {"max_pool3d_with_indices", "self"},
    // Pads.
    {"reflection_pad1d", "self"},
    {"reflection_pad2d", "self"},
    {"reflection_pad3d", "self"},
    {"replication_pad1d", "self"},
    {"replication_pad2d", "self"},
    {"replication_pad3d", "self"},
    // Picking elements, and placing them.
    {"cummax", "self"},
    {"cummin", "self"},
    {"gather", "self"},
    {"masked_select", "self"},
    {"nll_loss_forward", "self"},
    {"nll_loss2d_forward", "self"},
    {"take", "self"},
    {"index_add", "source"},
    {"index_copy", "source"},
    {"put", "source"},
    // The rest.
    {"_fft_r2c", "self"},
};

// Tells the guard's pack hook which tensor it need not keep.
class UnreadKernel final : public c10::OperatorKernel {
 public:
  UnreadKernel(const c10::FunctionSchema& schema, const Unread& row)
      : argument_(schema.argumentIndexWithName(row.argument).value()),
        trained_(schema.argumentIndexWithName(row.unless_trained)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    saved::this_thread().unread = find(torch::jit::last(*stack, op.schema().arguments().size()));
    const auto forget = c10::make_scope_exit([] { saved::this_thread().unread = nullptr; });
    op.schema().is_mutable() ? around_write(op, keys, stack) : op.redispatchBoxed(to_stock(keys), stack);
  }

 private:
  const c10::TensorImpl* find(c10::ArrayRef<c10::IValue> values) const {
    if (!at::GradMode::is_enabled() || !saved::recomputing() || is_intercepted()) return nullptr;
    const Tensor& tensor = values[argument_].toTensor();
    if (!is_ordinary(tensor) || int64_t(tensor.nbytes()) < recompute::smallest_tagged) return nullptr;
    if (!tensor.is_cpu() && !tensor.is_cuda()) return nullptr;  // max-pooling on MPS, for one, does read it
    if (saved::host.is_parameter(tensor) || (trained_ && values[*trained_].toTensor().requires_grad())) return nullptr;
    // The hook could not tell one use of it from another, nor from those of forward-mode AD.
    for (size_t i = 0; i < values.size(); ++i) {
      if (!values[i].isTensor() || !values[i].toTensor().defined()) continue;
      const Tensor& other = values[i].toTensor();
      if ((i != argument_ && other.is_same(tensor)) || other._fw_grad(0).defined()) return nullptr;
    }
    return tensor.unsafeGetTensorImpl();
  }

  size_t argument_;
  std::optional<int> trained_;
};

}  // namespace

void observe_unread(bool writers) {
  std::vector<std::pair<c10::OperatorHandle, const Unread*>> found;
  for (const c10::OperatorName& full : c10::Dispatcher::singleton().getAllOpNames()) {
    if (full.getNamespace() != "aten") continue;
    std::string_view name = std::string_view(full.name).substr(std::strlen("aten::"));
    const bool in_place = name.back() == '_';
    name.remove_suffix(in_place);
    const auto row =
        std::find_if(std::begin(kUnread), std::end(kUnread), [&](auto& each) { return each.name == name; });
    const auto op = row == std::end(kUnread) ? std::nullopt : c10::Dispatcher::singleton().findSchema(full);
    if (op && in_place == writers && op->schema().is_mutable() == in_place &&
        op->hasKernelForDispatchKey(c10::DispatchKey::Autograd) &&
        !op->hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd))
      found.emplace_back(*op, row);
  }
  register_in_front([&](torch::Library& m) {
    for (const auto& [op, row] : found) {
      m.impl(c10::toString(op.operator_name()).c_str(),
             torch::CppFunction::makeFromBoxedFunctor(std::make_unique<UnreadKernel>(op.schema(), *row)));
    }
  });
}

}  // namespace safe_ops::intercept
