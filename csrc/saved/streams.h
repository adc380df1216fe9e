// Handing a tensor from one stream to another.
#pragma once

#include <ATen/core/Tensor.h>

namespace safe_ops::saved {

// Empty for a device that has none.
std::optional<c10::Stream> current_stream(c10::Device device);

// Tells the allocator that `stream` reads a tensor, or it would reuse the memory as soon as its own stream is done.
void note_use(const at::Tensor& tensor, c10::Stream stream);

// Lets the current stream read a tensor that was filled on `writer`.
void wait_for(c10::Stream writer, const at::Tensor& tensor);

}  // namespace safe_ops::saved
