#ifdef __x86_64__
#define SAFE_OPS_ISA avx512
#define SAFE_OPS_VECTOR_BYTES 64
#define SAFE_OPS_TARGET "avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c,bmi2"
#include "isa.h"
#endif
