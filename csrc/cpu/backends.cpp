#include "backends.h"

namespace safe_ops::cpu {

const Backend* baseline_backend();
const Backend* avx2_backend();
const Backend* avx512_backend();

std::vector<const Backend*> supported_backends() {
  std::vector<const Backend*> found;
#ifdef __x86_64__
  // Every processor with AVX2 and FMA has F16C, which not every compiler can ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl")) {
      found.push_back(avx512_backend());
    }
    found.push_back(avx2_backend());
  }
#endif
  found.push_back(baseline_backend());
  return found;
}

}  // namespace safe_ops::cpu
