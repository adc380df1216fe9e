// The translation unit that NVRTC compiles, once for each kernel that is used.
//
// A kernel's name, such as safe_ops_ForwardSweep_BFloat16_8_Relu_Masks, is all that tells it from the others. Its
// parts arrive as the macros SAFE_OPS_KERNEL, SAFE_OPS_DTYPE, SAFE_OPS_LANES and SAFE_OPS_WITH_TRAITS, and the whole as
// SAFE_OPS_NAME. A program's name ends in its instructions, which arrive as SAFE_OPS_CODE. See
// safe_ops/_native/build/cuda.py.
#include "backward.h"
#include "forward.h"
#include "groups.h"
#include "loss.h"
#include "program.h"
#include "statistics.h"
#include "windows.h"

// Without this, taking the address of an argument makes each thread copy it.
#if __CUDA_ARCH__ >= 700
#define SAFE_OPS_ARGUMENT const __grid_constant__
#else
#define SAFE_OPS_ARGUMENT const
#endif

using Kernel = safe_ops::cuda::SAFE_OPS_KERNEL;

extern "C" __global__ void __launch_bounds__(Kernel::kThreads)
    SAFE_OPS_NAME(SAFE_OPS_ARGUMENT Kernel::Call call, SAFE_OPS_ARGUMENT Kernel::Plan plan) {
  Kernel::run(call, plan);
}
