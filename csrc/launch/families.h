// Holds back each family of a GPU's kernels until it has passed its check. See docs/cuda.md.
//
// A family is named after an activation ("none" is the plain add), or is a norm's "planes", "columns" or "groups", or
// is "losses" or "programs". Each is checked apart for each device and dtype, and in its general form apart from its
// specialised one.
#pragma once

#include <optional>

#include "layout.h"

namespace safe_ops {

// True means that the family has passed, and false that it may not be used now. No answer lets this one call through,
// as the check's own calls must be. It may block, and may run ops itself.
using Checker = std::optional<bool> (*)(c10::Device, c10::ScalarType, const char* family, bool general);

// Forgets what has passed on the devices of this type. With null, their kernels need no check.
void before_each_family(c10::DeviceType type, Checker checker);

// Whether an element-wise op may read this tensor, for which has_kernel() holds.
bool is_checked(const Tensor& tensor, Act kind);

// Likewise for a norm, with the activation that is fused to it.
bool is_checked(const Tensor& tensor, const Shape& shape, Act kind);

// Likewise for cross-entropy, whose kernels have the general form alone.
bool is_checked_for_loss(const Tensor& tensor);

// One check serves the programs of every dtype and form, and the codes of windows.
bool is_checked_for_programs(c10::Device device, bool may_block = true);

}  // namespace safe_ops
