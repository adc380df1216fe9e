// Max-pooling and linear upsampling of contiguous images on the CPU, where stock's kernels take one cell at a time.
#include <ATen/ops/max_pool2d_with_indices_meta_dispatch.h>
#include <ATen/record_function.h>

#include "../launch/launch.h"
#include "../launch/program.h"
#include "ops.h"

namespace safe_ops::ops {
namespace {

// Each output of a row takes one lane of a vector.
constexpr int64_t kNarrowestOutput = 4;

bool has_planes(const Tensor& input) {
  return input.is_cpu() && has_kernel(input) && input.numel() > 0 && input.is_contiguous() &&
         input.suggest_memory_format() == at::MemoryFormat::Contiguous;
}

// The places are worked out in the type of stock's arithmetic, whose backward pass must agree with them.
template <class Real>
std::vector<Upsample::Tap> taps_of(int64_t input, int64_t output, bool align_corners, std::optional<double> scale) {
  Real pitch = scale > 0 ? Real(1 / *scale) : Real(input) / output;
  if (align_corners) pitch = Real(input - 1) / std::max<int64_t>(output - 1, 1);
  std::vector<Upsample::Tap> taps;
  for (int64_t i = 0; i < output; ++i) {
    const Real place = align_corners ? pitch * i : std::max<Real>(std::fma(pitch, i + Real(0.5), Real(-0.5)), 0);
    const int64_t cell = input == output ? i : std::min(int64_t(place), input - 1);
    const Real share = input == output ? 0 : std::min<Real>(place - cell, 1);
    taps.push_back({{cell, input == output ? i : std::min(cell + 1, input - 1)}, {1 - share, share}});
  }
  return taps;
}

}  // namespace

std::tuple<Tensor, Tensor> max_pool2d(const Tensor& input, c10::IntArrayRef kernel, c10::IntArrayRef stride,
                                      c10::IntArrayRef padding, c10::IntArrayRef dilation, bool ceil_mode) {
  if (!has_planes(input)) return {};
  // This checks the arguments too.
  const Tensor shaped =
      std::get<0>(at::meta::max_pool2d_with_indices(input, kernel, stride, padding, dilation, ceil_mode));
  const auto windows = windows_of(input, shaped, 2, kernel, stride, padding, dilation);
  MaxPool call{dtype_of(input.scalar_type()), shaped.numel() / (shaped.size(-2) * shaped.size(-1)), windows[0],
               windows[1]};
  const auto reach = [](const Window& side) { return side.input + side.span() + side.stride; };
  if (call.width.output < kNarrowestOutput || double(reach(call.height)) * reach(call.width) > INT32_MAX) return {};
  RECORD_FUNCTION("safe_ops::max_pool2d", c10::ArrayRef<const c10::IValue>());
  const Tensor output = empty_vector(shaped.sizes(), input.scalar_type(), input.device());
  const Tensor indices = empty_vector(shaped.sizes(), at::kLong, input.device());
  call.x = address(input);
  call.y = mutable_address(output);
  call.indices = indices.mutable_data_ptr<int64_t>();
  if (!Launch(input.device()).max_pool(call)) return {};
  return {output, indices};
}

Tensor upsample(const Tensor& input, c10::IntArrayRef sizes, bool align_corners,
                c10::ArrayRef<std::optional<double>> scales) {
  const size_t dims = scales.size();
  if (!has_planes(input) || sizes.size() != dims || size_t(input.dim()) != dims + 2 ||
      *std::min_element(sizes.begin(), sizes.end()) < 1)
    return {};
  c10::DimVector shape{input.size(0), input.size(1)};
  shape.append(sizes.begin(), sizes.end());
  if (c10::multiply_integers(shape) < smallest_fused || sizes.back() < std::max(input.size(-1), kNarrowestOutput) ||
      sizes.back() > INT32_MAX || input.sizes() == c10::IntArrayRef(shape))
    return {};
  RECORD_FUNCTION("safe_ops::upsample", c10::ArrayRef<const c10::IValue>());
  const Tensor output = empty_vector(shape, input.scalar_type(), input.device());
  Upsample call{dtype_of(input.scalar_type()), shape[0] * shape[1], {}, address(input), mutable_address(output)};
  std::vector<Upsample::Tap> taps[3];
  for (size_t d = 0; d < dims; ++d) {
    taps[d] = (call.dtype == Dtype::Double ? taps_of<double> : taps_of<float>)(input.size(2 + d), sizes[d],
                                                                               align_corners, scales[d]);
    call.axes[3 - dims + d] = {input.size(2 + d), sizes[d], taps[d].data()};
  }
  return Launch(input.device()).upsample(call) ? output : Tensor();
}

}  // namespace safe_ops::ops
