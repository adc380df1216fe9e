// The kernels on 128-bit vectors, with no instruction beyond the compiler's default: SSE2 or NEON.
#define SAFE_OPS_ISA baseline
#define SAFE_OPS_VECTOR_BYTES 16
#include "isa.h"
