// Copying between channels_last and contiguous, which takes stock's kernel dozens of times as long as a plain copy.
#pragma once

#include <cstdint>

namespace safe_ops::cpu {

// From a contiguous [count, rows, columns] array of elements of 2, 4 or 8 bytes to a [count, columns, rows] one.
void transpose(const void* from, void* to, int element_bytes, int64_t count, int64_t rows, int64_t columns);

}  // namespace safe_ops::cpu
