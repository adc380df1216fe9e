// The CUDA back end. See docs/cuda.md.
#pragma once

#include "../backend.h"
#include "driver.h"

namespace safe_ops::cuda {

// It lasts as long as the process. The caller of each of its functions makes the device current.
const Backend* make_backend(const std::string& driver_library, int device, Compiler compile);

}  // namespace safe_ops::cuda
