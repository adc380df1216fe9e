// Weights that are gathered for one layer and released again by `.data =`, as in DeepSpeed's ZeRO-3.
#pragma once

#include <ATen/core/Tensor.h>

namespace safe_ops::saved {

// Call just before `tensor.data = data`.
void before_rebinding(const at::Tensor& tensor, const at::Tensor& data);

// Whether a parameter was empty until `.data =` gave it values, and so is likely to be released again.
bool is_gathered(const at::Tensor& parameter);

}  // namespace safe_ops::saved
