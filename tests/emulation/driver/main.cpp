// Runs one check of the emulated CUDA back end: driver CHECK DTYPE ORDER. tests/test_cuda_source.py runs them
// all.
#include <map>

#include "harness.h"

int main(int count, char** arguments) {
  const std::map<std::string, void (*)(Harness&)> checks = {
      {"forward", check_forward},
      {"special_values", check_special_values},
      {"chains", check_chains},
      {"normalize", check_normalize},
      {"stability", check_stability},
      {"backward", check_backward},
      {"flat_backward", check_flat_backward},
      {"determinism", check_determinism},
      {"launches", check_launches},
      {"huge", check_huge},
  };
  for (const Format& format : {kFloat32, kFloat64, kBFloat16, kFloat16}) {
    if (count != 4 || !checks.count(arguments[1]) || std::strcmp(arguments[2], format.name)) continue;
    const int order = std::atoi(arguments[3]);
    safe_ops_emulation_set_order(order);
    Harness harness(format);
    harness.generator.seed(order + 1);  // so each order also meets other options and alignments
    checks.at(arguments[1])(harness);
    std::printf("%lld comparisons passed\n", (long long)harness.comparisons);
    return 0;
  }
  std::fprintf(stderr, "usage: driver CHECK DTYPE ORDER\n");
  return 2;
}
