#include "layout.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/TensorIterator.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/GradMode.h>
#include <c10/util/strides.h>

#include "../cpu/transpose.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace safe_ops {
namespace {

// A large tensor is often fresh from the system, and its page faults cost several times the kernel that fills it.
// Where huge pages are given only on request, this asks for them, as NumPy does.
void advise_huge_pages([[maybe_unused]] const Tensor& tensor) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t huge_page = 2 << 20;
  if (tensor.nbytes() < 2 * huge_page) return;
  const auto start = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
  const uintptr_t begin = (start + huge_page - 1) & -huge_page, end = (start + tensor.nbytes()) & -huge_page;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides, c10::ScalarType dtype, c10::Device device) {
  if (!device.is_cpu()) return at::empty_strided(sizes, strides, at::TensorOptions(dtype).device(device));
  Tensor tensor = at::detail::empty_strided_cpu(sizes, strides, dtype);
  advise_huge_pages(tensor);
  return tensor;
}

bool has_channels_last(const Tensor& tensor) {
  return tensor.is_contiguous(tensor.dim() == 5 ? at::MemoryFormat::ChannelsLast3d : at::MemoryFormat::ChannelsLast);
}

// Returns whether it has made the copy.
bool transposes(const Tensor& from, const Tensor& to) {
  constexpr int64_t kFewest = 1 << 14;
  if (!from.is_cpu() || !has_kernel(from) || !to.is_cpu() || from.numel() < kFewest || from.dtype() != to.dtype() ||
      from.sizes() != to.sizes())
    return false;
  const bool to_last = from.is_contiguous() && has_channels_last(to);
  if (!to_last && !(to.is_contiguous() && has_channels_last(from))) return false;
  const int64_t channels = from.size(1), plane = from.numel() / (from.size(0) * channels);
  cpu::transpose(from.const_data_ptr(), to.mutable_data_ptr(), from.element_size(), from.size(0),
                 to_last ? channels : plane, to_last ? plane : channels);
  return true;
}

}  // namespace

Layout::Layout(const Tensor& tensor, c10::IntArrayRef strides)
    : sizes_(tensor.sizes()), strides_(strides), dtype_(tensor.scalar_type()), device_(tensor.device()) {}

Layout Layout::like(const Tensor& tensor) {
  if (tensor.is_non_overlapping_and_dense()) return {tensor, tensor.strides()};
  return {tensor, at::infer_dense_strides(tensor.sizes(), tensor.strides())};
}

// Only the strides of dimensions of size 1 can differ from those of like(). They place no element, but the next
// operator picks its memory format by them.
Layout Layout::for_pointwise(const Tensor& input, const Tensor& other) {
  if (std::find(input.sizes().begin(), input.sizes().end(), 1) == input.sizes().end()) return like(input);
  if (input.is_contiguous()) return {input, c10::contiguous_strides(input.sizes())};
  const Tensor result;
  at::TensorIteratorConfig config;
  config.add_output(result).add_const_input(input);
  if (other.defined()) config.add_const_input(other);
  return {input, config.build().output().strides()};
}

Layout Layout::for_batch_norm(const Tensor& tensor) {
  auto format = at::MemoryFormat::Contiguous;
  if (!tensor.is_contiguous()) {
    const auto last = tensor.dim() == 5 ? at::MemoryFormat::ChannelsLast3d : at::MemoryFormat::ChannelsLast;
    format = tensor.is_contiguous(last) ? last : tensor.suggest_memory_format();
  }
  return in_format(tensor, format);
}

Layout Layout::in_format(const Tensor& tensor, at::MemoryFormat format) {
  if (format == at::MemoryFormat::ChannelsLast) return {tensor, c10::get_channels_last_strides_2d(tensor.sizes())};
  if (format == at::MemoryFormat::ChannelsLast3d) return {tensor, c10::get_channels_last_strides_3d(tensor.sizes())};
  return {tensor, c10::contiguous_strides(tensor.sizes())};
}

bool Layout::matches(const Tensor& tensor) const {
  if (tensor.scalar_type() != dtype_ || tensor.device() != device_ || tensor.sizes() != sizes()) return false;
  const auto strides = tensor.strides();
  for (size_t d = 0; d < sizes_.size(); ++d) {
    if (sizes_[d] > 1 && strides[d] != strides_[d]) return false;
  }
  return true;
}

Tensor Layout::empty(c10::ScalarType dtype) const {
  return empty_strided(sizes_, strides_, dtype, device_);
}

Tensor Layout::empty_mask() const {
  return empty_vector(mask_bytes(numel()), at::kByte, device_);
}

Tensor Layout::conform(const Tensor& tensor) const {
  if (!tensor.defined() || matches(tensor)) return tensor;
  const c10::NoGradGuard no_grad;
  Tensor copy = empty();
  return transposes(tensor, copy) ? std::move(copy) : copy.copy_(tensor);
}

Dtype dtype_of(c10::ScalarType type) {
  switch (type) {
    case at::kDouble:
      return Dtype::Double;
    case at::kBFloat16:
      return Dtype::BFloat16;
    case at::kHalf:
      return Dtype::Half;
    case at::kFloat:
      return Dtype::Float;
    default:
      TORCH_INTERNAL_ASSERT(false, "there is no kernel for ", type);
  }
}

Dtype Layout::dtype() const {
  return dtype_of(dtype_);
}

Shape Layout::by_channel() const {
  const int64_t channels = sizes_[1], per_channel = numel() / channels;
  if (channels == 1) return {1, 1, per_channel};
  const int64_t inner = std::max<int64_t>(strides_[1], 1);
  return {per_channel / inner, channels, inner};
}

Shape Layout::by_group(int64_t groups) const {
  const int64_t samples = sizes_[0], channels = sizes_[1], plane = numel() / (samples * channels);
  const bool last = channels > 1 && strides_[1] == 1;
  return {last ? plane : 1, channels, last ? 1 : plane, samples, channels / groups};
}

// A list may give one number for all dimensions, and an empty stride is the kernel's size.
Windows windows_of(const Tensor& input, const Tensor& output, int64_t dims, c10::IntArrayRef kernel,
                   c10::IntArrayRef stride, c10::IntArrayRef padding, c10::IntArrayRef dilation) {
  Windows found;
  for (int64_t d = 0; d < dims; ++d) {
    const auto of = [&](c10::IntArrayRef list) { return list[list.size() == 1 ? 0 : d]; };
    found.push_back({input.size(d - dims), output.size(d - dims), of(kernel), of(stride.empty() ? kernel : stride),
                     of(padding), of(dilation)});
  }
  return found;
}

Tensor empty_vector(c10::IntArrayRef sizes, c10::ScalarType dtype, c10::Device device) {
  return empty_strided(sizes, c10::contiguous_strides(sizes), dtype, device);
}

}  // namespace safe_ops
