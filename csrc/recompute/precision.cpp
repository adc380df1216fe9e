#include "precision.h"

#include <ATen/Context.h>

namespace safe_ops::recompute {
namespace {

struct Switch {
  int (*get)();
  void (*set)(int);
};

template <auto getter, auto setter>
constexpr Switch kFlag{[] { return int((at::globalContext().*getter)()); },
                       [](int on) { (at::globalContext().*setter)(on); }};

template <auto getter, auto setter>
constexpr Switch kReduction{[] { return int((at::globalContext().*getter)()); },
                            [](int value) {
                              using Option = at::CuBLASReductionOption;
                              (at::globalContext().*setter)(
                                  Option(value) == Option::AllowReducedPrecisionWithSplitK,
                                  Option(value) != Option::DisallowReducedPrecisionDisallowSplitK);
                            }};

// An operator with no precision of its own follows its back end's, and is left to do so wherever that gives the value.
template <at::Float32Backend backend, at::Float32Op op>
constexpr Switch kFloat32{[] { return int(at::globalContext().float32Precision(backend, op)); },
                          [](int value) {
                            at::Context& context = at::globalContext();
                            context.setFloat32Precision(backend, op, at::Float32Precision::NONE);
                            if (int(context.float32Precision(backend, op)) == value) return;
                            const bool is_none = at::Float32Precision(value) == at::Float32Precision::NONE;
                            context.setFloat32Precision(
                                backend, op, is_none ? at::Float32Precision::IEEE : at::Float32Precision(value));
                          }};

using at::Context;
constexpr std::array<Switch, Precision::kSwitches> kTable{
    kFlag<&Context::userEnabledMkldnn, &Context::setUserEnabledMkldnn>,
    kFlag<&Context::userEnabledCuDNN, &Context::setUserEnabledCuDNN>,
    kFlag<&Context::benchmarkCuDNN, &Context::setBenchmarkCuDNN>,
    kFlag<&Context::deterministicCuDNN, &Context::setDeterministicCuDNN>,
    kFlag<&Context::userEnabledNNPACK, &Context::setUserEnabledNNPACK>,
    kFlag<&Context::allowFP16AccumulationCuBLAS, &Context::setAllowFP16AccumulationCuBLAS>,
    kReduction<&Context::allowFP16ReductionCuBLAS, &Context::setAllowFP16ReductionCuBLAS>,
    kReduction<&Context::allowBF16ReductionCuBLAS, &Context::setAllowBF16ReductionCuBLAS>,
    kFloat32<at::Float32Backend::CUDA, at::Float32Op::CONV>,
    kFloat32<at::Float32Backend::CUDA, at::Float32Op::MATMUL>,
    kFloat32<at::Float32Backend::MKLDNN, at::Float32Op::CONV>,
    kFloat32<at::Float32Backend::MKLDNN, at::Float32Op::MATMUL>,
};

}  // namespace

Precision Precision::current(bool for_product) {
  Precision now;
  now.count_ = for_product ? kSwitches : 1;
  for (size_t i = 0; i < now.count_; ++i) now.values_[i] = kTable[i].get();
  return now;
}

Precision Precision::impose() const {
  const Precision before = current(count_ == kSwitches);
  for (size_t i = 0; i < count_; ++i) {
    if (values_[i] != before.values_[i]) kTable[i].set(values_[i]);
  }
  return before;
}

}  // namespace safe_ops::recompute
