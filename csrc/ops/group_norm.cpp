// GroupNorm, and InstanceNorm, whose groups are single channels: which calls have a kernel, and the result's layout.
#include <ATen/autocast_mode.h>
#include <ATen/ops/group_norm.h>
#include <ATen/ops/instance_norm.h>
#include <ATen/ops/ones.h>

#include <atomic>

#include "../autograd/function.h"
#include "../saved/direct.h"
#include "norm.h"
#include "output.h"

namespace safe_ops::ops {
namespace {

// Each plane has constants of its own, which for tiny planes take more memory than the elements do.
constexpr int64_t kTinyPlane = 16, kManyTinyPlanes = 1 << 9;

bool has_group_kernel(const Tensor& input, const NormArguments& args) {
  if (!has_kernel(input) || input.dim() < 2 || input.numel() == 0 || !(args.eps >= 0)) return false;
  for (const Tensor* state : {&args.running_mean, &args.running_var, &args.weight, &args.bias}) {
    if (state->defined() && state->dim() != 1) return false;
  }
  const int64_t planes = input.size(0) * input.size(1);
  if (planes > kManyTinyPlanes && input.numel() < planes * kTinyPlane) return false;
  return operands_fit(input, args);
}

// The calls for which stock may choose a different layout. The last two are InstanceNorm's with running statistics.
enum Call { kGroups, kInstances, kUpdating, kFrozen, kCalls };

// It depends on the device and on the version of torch, so stock is asked once, with a tiny tensor.
bool stock_keeps_channels_last(Call call, c10::Device device) {
  enum Answer { kUnknown, kKeeps, kDrops };
  static std::atomic<Answer> answers[kCalls][2];
  std::atomic<Answer>& answer = answers[call][device.is_cuda()];
  if (answer == kUnknown) {
    const saved::DirectDispatch direct;
    const at::DisableRecordFunctionGuard unrecorded;
    const auto ones = [&](c10::IntArrayRef sizes) { return at::ones(sizes, at::device(device).dtype(at::kFloat)); };
    const auto statistic = [&] { return call == kInstances ? Tensor() : ones(2); };
    const Tensor x = ones({2, 2, 2, 2}).permute({0, 3, 1, 2});
    const Tensor y = call == kGroups ? at::group_norm(x, 1)
                                     : at::instance_norm(x, {}, {}, statistic(), statistic(), call != kFrozen,
                                                         /*momentum=*/0.1, /*eps=*/1e-5, /*cudnn_enabled=*/false);
    answer = y.is_contiguous() ? kDrops : kKeeps;
  }
  return answer == kKeeps;
}

// That of stock's output and of its gradient. There is none where a GPU's would be channels_last, which our kernels
// cannot group. Stock's own then does better than ours would between two copies.
std::optional<at::MemoryFormat> output_format(Call call, const Tensor& input) {
  const at::MemoryFormat format = input.suggest_memory_format();
  if (format == at::MemoryFormat::Contiguous || !stock_keeps_channels_last(call, input.device()))
    return at::MemoryFormat::Contiguous;
  if (backend_for(input.device())->takes_groups_last()) return format;
  return input.is_cuda() ? std::nullopt : std::optional(at::MemoryFormat::Contiguous);  // the tests' CUDA on a CPU
}

// A copy has the input's history, and is kept in its place, so that backward need not make it again.
Tensor conformed(const Tensor& input, const Layout& layout, at::MemoryFormat format) {
  if (!input.is_cpu() || input.is_contiguous(format)) return input.contiguous(format);
  Tensor copy = layout.conform(input);
  if (!autograd::records(input)) return copy;
  copy = autograd::with_history(copy, torch::autograd::impl::gradient_edge(input));
  if (saved::recomputing() && recompute::is_worth_tagging(copy))
    recompute::Ledger::offer(copy, stages_of(layout, input).finish());
  return copy;
}

Normalized normalize_in(at::MemoryFormat format, const char* name, const Tensor& input, int64_t groups,
                        const NormArguments& args) {
  const Layout layout = Layout::in_format(input, format);
  const Shape shape = args.training ? layout.by_group(groups) : layout.by_channel();
  return normalize(name, conformed(input, layout, format), layout, shape, args, Write::None);
}

// On a GPU, autocast runs group_norm in float32. A call that came through the dispatcher has been cast already.
bool needs_autocast(const Tensor& input) {
  return input.is_cuda() && at::autocast::is_autocast_enabled(at::kCUDA);
}

Tensor widened(const Tensor& tensor) {
  return tensor.defined() && at::isReducedFloatingType(tensor.scalar_type()) ? tensor.to(at::kFloat) : tensor;
}

// Each moves towards the samples' average.
void update_running(const NormArguments& args, const Tensor& constants, const Tensor& input) {
  if (!constants.defined()) return;  // our kernels did not take the call
  const c10::NoGradGuard no_grad;
  const int64_t samples = input.size(0), channels = input.size(1), count = input.numel() / (samples * channels);
  const Tensor batch = constants.slice(0, 2 * channels).view({kGroupRows, samples, channels}).mean(1);
  const auto update = [&](const Tensor& running, GroupRow row, double correction) {
    running.copy_(batch[row].mul(args.momentum * correction).add(running, 1 - args.momentum));
  };
  update(args.running_mean, kGroupMean, 1);
  update(args.running_var, kGroupVariance, double(count) / double(count - 1));
}

}  // namespace

Tensor group_norm(const Tensor& input, int64_t groups, const NormArguments& args) {
  if (has_kernel(input) && needs_autocast(input)) {
    const c10::impl::ExcludeDispatchKeyGuard once(c10::DispatchKey::AutocastCUDA);
    NormArguments wide = args;
    wide.weight = widened(args.weight);
    wide.bias = widened(args.bias);
    return group_norm(widened(input), groups, wide);
  }
  if (!has_group_kernel(input, args) || groups < 1 || input.size(1) % groups || input.numel() == groups) return {};
  for (const Tensor* parameter : {&args.weight, &args.bias}) {  // only on the CPU does stock let them be wider
    if (input.is_cuda() && parameter->defined() && parameter->dtype() != input.dtype()) return {};
  }
  const auto format = output_format(kGroups, input);
  if (!format) return {};
  RECORD_FUNCTION("safe_ops::group_norm_act", c10::ArrayRef<const c10::IValue>());
  return normalize_in(*format, "SafeGroupNorm", input, groups, args).output;
}

Tensor instance_norm(const Tensor& input, const NormArguments& args) {
  if (!has_group_kernel(input, args) || (args.training && input.numel() == input.size(0) * input.size(1))) return {};
  const bool updates = args.training && args.running_mean.defined();
  if (updates && (args.running_mean.is_inference() || args.running_var.is_inference())) return {};
  const auto format = output_format(updates ? kUpdating : args.training ? kInstances : kFrozen, input);
  if (!format) return {};
  RECORD_FUNCTION("safe_ops::instance_norm_act", c10::ArrayRef<const c10::IValue>());
  NormArguments own = args;
  if (updates) own.running_mean = own.running_var = Tensor();
  const Normalized result = normalize_in(*format, "SafeInstanceNorm", input, input.size(1), own);
  if (updates) update_running(args, result.constants, input);
  return result.output;
}

}  // namespace safe_ops::ops
