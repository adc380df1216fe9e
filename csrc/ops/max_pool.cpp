// Max-pooling of contiguous images on the CPU, where stock's kernel takes one cell at a time. Ours has the same bits.
#include <ATen/ops/max_pool2d_with_indices_meta_dispatch.h>
#include <ATen/record_function.h>

#include "../launch/launch.h"
#include "ops.h"

namespace safe_ops::ops {
namespace {

// Each window of a row takes one lane of a vector.
constexpr int64_t kFewestWindows = 4;

}  // namespace

std::tuple<Tensor, Tensor> max_pool2d(const Tensor& input, c10::IntArrayRef kernel, c10::IntArrayRef stride,
                                      c10::IntArrayRef padding, c10::IntArrayRef dilation, bool ceil_mode) {
  if (!input.is_cpu() || !has_kernel(input) || input.numel() == 0 || !input.is_contiguous() ||
      input.suggest_memory_format() != at::MemoryFormat::Contiguous)
    return {};
  // This checks the arguments too.
  const Tensor shaped =
      std::get<0>(at::meta::max_pool2d_with_indices(input, kernel, stride, padding, dilation, ceil_mode));
  const auto windows = windows_of(input, shaped, 2, kernel, stride, padding, dilation);
  MaxPool call{dtype_of(input.scalar_type()), shaped.numel() / (shaped.size(-2) * shaped.size(-1)), windows[0],
               windows[1]};
  const auto reach = [](const Window& side) { return side.input + side.span() + side.stride; };
  if (call.width.output < kFewestWindows || double(reach(call.height)) * reach(call.width) > INT32_MAX) return {};
  RECORD_FUNCTION("safe_ops::max_pool2d", c10::ArrayRef<const c10::IValue>());
  const Tensor output = empty_vector(shaped.sizes(), input.scalar_type(), input.device());
  const Tensor indices = empty_vector(shaped.sizes(), at::kLong, input.device());
  call.x = address(input);
  call.y = mutable_address(output);
  call.indices = indices.mutable_data_ptr<int64_t>();
  if (!Launch(input.device()).max_pool(call)) return {};
  return {output, indices};
}

}  // namespace safe_ops::ops
