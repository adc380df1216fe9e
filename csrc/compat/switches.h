// The process-wide switches that decide which kernel, and so which bits, a convolution or a product gives.
#pragma once

#include <ATen/Context.h>

#include "version.h"

namespace safe_ops::compat {

struct Switch {
  int (*get)();
  void (*set)(int);
};

template <auto getter, auto setter>
constexpr Switch kFlag{[] { return int((at::globalContext().*getter)()); },
                       [](int on) { (at::globalContext().*setter)(on); }};

#if SAFE_OPS_TORCH_AT_LEAST(2, 10)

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

#else

template <auto getter, auto setter>
constexpr Switch kReduction = kFlag<getter, setter>;

#endif

#if SAFE_OPS_TORCH_AT_LEAST(2, 9) && !SAFE_OPS_TORCH_AT_LEAST(2, 10)

// This version goes by names.
inline constexpr const char* kPrecisions[] = {"none", "ieee", "tf32", "bf16"};
inline constexpr char kCuda[] = "cuda", kMkldnn[] = "mkldnn", kConv[] = "conv", kMatmul[] = "matmul";

template <const char* backend, const char* op>
constexpr Switch kFloat32{[] {
                            const std::string name = at::globalContext().float32Precision(backend, op);
                            return int(std::find(kPrecisions, std::end(kPrecisions), name) - kPrecisions);
                          },
                          [](int value) {
                            at::Context& context = at::globalContext();
                            context.setFloat32Precision(backend, op, "none");
                            if (context.float32Precision(backend, op) == kPrecisions[value]) return;
                            context.setFloat32Precision(backend, op, value ? kPrecisions[value] : "ieee");
                          }};

#endif

// The first matters to other operators too.
inline constexpr Switch kSwitches[] = {
    kFlag<&at::Context::userEnabledMkldnn, &at::Context::setUserEnabledMkldnn>,
    kFlag<&at::Context::userEnabledCuDNN, &at::Context::setUserEnabledCuDNN>,
    kFlag<&at::Context::benchmarkCuDNN, &at::Context::setBenchmarkCuDNN>,
    kFlag<&at::Context::deterministicCuDNN, &at::Context::setDeterministicCuDNN>,
    kFlag<&at::Context::userEnabledNNPACK, &at::Context::setUserEnabledNNPACK>,
    kFlag<&at::Context::allowFP16AccumulationCuBLAS, &at::Context::setAllowFP16AccumulationCuBLAS>,
    kReduction<&at::Context::allowFP16ReductionCuBLAS, &at::Context::setAllowFP16ReductionCuBLAS>,
    kReduction<&at::Context::allowBF16ReductionCuBLAS, &at::Context::setAllowBF16ReductionCuBLAS>,
#if SAFE_OPS_TORCH_AT_LEAST(2, 10)
    kFloat32<at::Float32Backend::CUDA, at::Float32Op::CONV>,
    kFloat32<at::Float32Backend::CUDA, at::Float32Op::MATMUL>,
    kFloat32<at::Float32Backend::MKLDNN, at::Float32Op::CONV>,
    kFloat32<at::Float32Backend::MKLDNN, at::Float32Op::MATMUL>,
#elif SAFE_OPS_TORCH_AT_LEAST(2, 9)
    kFloat32<kCuda, kConv>,
    kFloat32<kCuda, kMatmul>,
    kFloat32<kMkldnn, kConv>,
    kFloat32<kMkldnn, kMatmul>,
#else
    kFlag<&at::Context::allowTF32CuDNN, &at::Context::setAllowTF32CuDNN>,
    kFlag<&at::Context::allowTF32OneDNN, &at::Context::setAllowTF32OneDNN>,
    {[] { return int(at::globalContext().float32MatmulPrecision()); },
     [](int value) { at::globalContext().setFloat32MatmulPrecision(at::Float32MatmulPrecision(value)); }},
#endif
};

}  // namespace safe_ops::compat
