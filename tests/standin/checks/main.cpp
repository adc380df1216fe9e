// Runs one check of a back end whose kernels the stand-in interprets. tests/native/test_cuda_kernels.py runs them all.
#include <map>

#include "harness.h"

// Returns what failed, or how many comparisons passed.
extern "C" const char* run_check(const Backend* backend, const char* check, const char* dtype) {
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
  const std::map<std::string, Format> formats = {
      {"float32", kFloat32}, {"float64", kFloat64}, {"bfloat16", kBFloat16}, {"float16", kFloat16}};
  static std::string verdict;
  Harness harness(*backend, formats.at(dtype));
  harness.generator.seed(standin_controls.order + 1);  // so each order also meets other options and alignments
  try {
    checks.at(check)(harness);
    verdict = std::to_string(harness.comparisons) + " comparisons passed";
  } catch (const std::exception& error) {
    verdict = std::string(error.what()) + " in " + harness.context;
  }
  return verdict.c_str();
}
