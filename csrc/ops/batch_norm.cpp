// BatchNorm: which calls have a kernel, and the layout of the result.
#include <ATen/native/Normalization.h>

#include "../autograd/function.h"
#include "norm.h"

namespace safe_ops::ops {
namespace {

bool accepts(const Tensor& input, const NormArguments& args) {
  if (!has_kernel(input) || input.dim() < 2 || input.size(1) == 0) return false;
  if (!args.exchange && input.numel() <= (args.training ? input.size(1) : 0)) return false;
  return (args.training ? args.eps > 0 : args.eps >= 0) && operands_fit(input, args);
}

// That of stock's output, which on a GPU depends on whether cuDNN would take the call.
Layout output_layout(const Tensor& input, const NormArguments& args) {
  if (!input.is_cuda()) return Layout::for_batch_norm(input);
  const auto backend = at::native::_select_batch_norm_backend(input, args.weight, args.bias, args.running_mean,
                                                              args.running_var, args.training, args.eps);
  if (backend == at::native::BatchNormBackend::Native) return Layout::like(input);
  return Layout::in_format(input, input.suggest_memory_format());
}

}  // namespace

Tensor batch_norm(const Tensor& input, const NormArguments& args, Write write) {
  if (!accepts(input, args)) return {};
  RECORD_FUNCTION("safe_ops::batch_norm_act", c10::ArrayRef<const c10::IValue>());
  const Layout layout = output_layout(input, args);
  const char* name = args.exchange ? "SafeSyncBatchNorm" : "SafeBatchNorm";
  return normalize(name, input, layout, layout.by_channel(), args, write).output;
}

}  // namespace safe_ops::ops
