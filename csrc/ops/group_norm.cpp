// GroupNorm, and InstanceNorm, whose groups are single channels: which calls have a kernel, and the result's layout.
#include <ATen/autocast_mode.h>

#include "../autograd/function.h"
#include "norm.h"

namespace safe_ops::ops {
namespace {

// Each plane has constants of its own, which for tiny planes take more memory than the elements do.
constexpr int64_t kTinyPlane = 16, kManyTinyPlanes = 1 << 13;

bool has_group_kernel(const Tensor& input, const NormArguments& args) {
  if (!has_kernel(input) || input.dim() < 2 || input.numel() == 0 || !(args.eps >= 0)) return false;
  for (const Tensor* state : {&args.running_mean, &args.running_var, &args.weight, &args.bias}) {
    if (state->defined() && state->dim() != 1) return false;
  }
  const int64_t planes = input.size(0) * input.size(1);
  if (planes > kManyTinyPlanes && input.numel() < planes * kTinyPlane) return false;
  return operands_fit(input, args);
}

// A copy is recorded, and kept in the input's place, so that backward need not make it again.
Normalized normalize_in(at::MemoryFormat format, const char* name, const Tensor& input, int64_t groups,
                        const NormArguments& args) {
  const Layout layout = Layout::in_format(input, format);
  const Shape shape = args.training ? layout.by_group(groups) : layout.by_channel();
  return normalize(name, input.contiguous(format), layout, shape, args, Write::None);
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
  RECORD_FUNCTION("safe_ops::group_norm_act", c10::ArrayRef<const c10::IValue>());
  const bool keeps_format = backend_for(input.device())->takes_groups_last();
  const auto format = keeps_format ? input.suggest_memory_format() : at::MemoryFormat::Contiguous;
  return normalize_in(format, "SafeGroupNorm", input, groups, args).output;
}

Tensor instance_norm(const Tensor& input, const NormArguments& args) {
  if (!has_group_kernel(input, args) || (args.training && input.numel() == input.size(0) * input.size(1))) return {};
  const bool updates = args.training && args.running_mean.defined();
  if (updates && (args.running_mean.is_inference() || args.running_var.is_inference())) return {};
  RECORD_FUNCTION("safe_ops::instance_norm_act", c10::ArrayRef<const c10::IValue>());
  NormArguments own = args;
  if (updates) own.running_mean = own.running_var = Tensor();
  const Normalized result = normalize_in(at::MemoryFormat::Contiguous, "SafeInstanceNorm", input, input.size(1), own);
  if (updates) update_running(args, result.constants, input);
  return result.output;
}

}  // namespace safe_ops::ops
