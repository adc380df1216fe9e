#ifdef __x86_64__
#define SAFE_OPS_ISA avx2
#define SAFE_OPS_VECTOR_BYTES 32
#define SAFE_OPS_TARGET "avx2,fma,f16c,bmi2"
#include "isa.h"
#endif
