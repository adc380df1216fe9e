// Operators whose kernels take a mutable pointer to what they only read, which would cost a copy or a recipe.
// tests/guard/test_op_samples.py finds the CPU's, and tests/gpu/test_memory.py holds a GPU's to it.
#include "../launch/devices.h"
#include "../saved/reading.h"
#include "in_front.h"
#include "intercept.h"

namespace safe_ops::intercept {
namespace {

constexpr const char* kReaders[] = {
    "_ctc_loss_backward",
    "_ctc_loss_backward.Tensor",
    "_cudnn_attention_backward",
    "_cudnn_attention_forward",
    "_cudnn_rnn",
    "_efficient_attention_backward",
    "_efficient_attention_forward",
    "_flash_attention_backward",
    "_flash_attention_forward",
    "_scaled_dot_product_cudnn_attention",
    "_scaled_dot_product_cudnn_attention_backward",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_backward",
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_flash_attention_for_cpu_backward",
    "batch_norm_backward",
    "channel_shuffle",
    "convolution",
    "convolution_backward",
    "cudnn_batch_norm",
    "cudnn_batch_norm_backward",
    "mkldnn_rnn_layer",
    "mkldnn_rnn_layer_backward",
    "native_batch_norm",
    "native_batch_norm_backward",
    "nll_loss2d_backward",
    "nll_loss2d_forward",
    "nll_loss_backward",
    "nll_loss_forward",
    "record_stream",  // it takes none, but before torch 2.13 the allocator would not know the memory for its own
};

// In training, BatchNorm does write to its running statistics, although its schema does not say so.
bool is_updated(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> values, size_t index) {
  const auto training = op.schema().argumentIndexWithName("training");
  return training && values[*training].toBool() && op.schema().arguments()[index].name().rfind("running_", 0) == 0;
}

void only_reads(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const auto values = torch::jit::last(*stack, op.schema().arguments().size());
  saved::Reading reading;
  for (size_t i = 0; i < values.size(); ++i) {
    const bool is_tensor = values[i].isTensor() && values[i].toTensor().defined();
    if (is_tensor && is_ordinary(values[i].toTensor()) && !is_updated(op, values, i)) reading.add(values[i].toTensor());
  }
  op.redispatchBoxed(to_backend(keys), stack);
}

}  // namespace

void observe_readers(torch::Library& m) {
  for (const char* name : kReaders) m.impl(name, torch::CppFunction::makeFromBoxedFunction<&only_reads>());
}

}  // namespace safe_ops::intercept
