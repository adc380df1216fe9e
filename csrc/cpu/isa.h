// Compiles the kernels for the instruction set SAFE_OPS_ISA and the dtype SAFE_OPS_DTYPE, which the build defines.
//
// The linker keeps one copy of each inline function. Whatever is shared between instruction sets is therefore
// included before the target is raised, and all that follows is private to this translation unit.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <optional>
#include <type_traits>
#include <utility>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "../backend.h"
#include "../math/group.h"
#include "../math/loss.h"
#include "backends.h"
#include "caches.h"
#include "threads.h"

#define SAFE_OPS_STRING_(text) #text
#define SAFE_OPS_STRING(text) SAFE_OPS_STRING_(text)
#define SAFE_OPS_PRAGMA(text) _Pragma(SAFE_OPS_STRING(text))

#if defined(SAFE_OPS_TARGET) && defined(__clang__)
SAFE_OPS_PRAGMA(clang attribute push(__attribute__((target(SAFE_OPS_TARGET))), apply_to = function))
#elif defined(SAFE_OPS_TARGET)
SAFE_OPS_PRAGMA(GCC target(SAFE_OPS_TARGET))
#endif

#include "backward.h"
#include "loss.h"
#include "normalize.h"
#include "pooling.h"
#include "program.h"
#include "upsampling.h"

namespace safe_ops::cpu {
namespace {

struct Kernels final : Backend {
  const char* name() const override { return SAFE_OPS_STRING(SAFE_OPS_ISA); }

  void forward(const Forward& call, Workspace& workspace) const override {
    run_forward<SAFE_OPS_DTYPE>(call, workspace);
  }

  void normalize(const Forward& call, const Norm& norm, Workspace& workspace) const override {
    run_normalize<SAFE_OPS_DTYPE>(call, norm, workspace);
  }

  void backward(const Backward& call, Workspace& workspace) const override {
    run_backward<SAFE_OPS_DTYPE>(call, workspace);
  }

  void moments(Dtype, Shape shape, const void* x, double* out, Workspace& workspace) const override {
    run_moments<SAFE_OPS_DTYPE>(shape, x, out, workspace);
  }

  void loss(const Loss& call, Workspace&) const override { LossKernels<SAFE_OPS_DTYPE>::run(call); }

  bool max_pool(const MaxPool& call, Workspace& workspace) const override {
    run_max_pool<SAFE_OPS_DTYPE>(call, workspace);
    return true;
  }

  bool upsample(const Upsample& call, Workspace& workspace) const override {
    run_upsample<SAFE_OPS_DTYPE>(call, workspace);
    return true;
  }

  void program(const Program& call, Workspace& workspace) const override {
    if constexpr (kServesAllDtypes) ProgramRunner<Float>(call, workspace).run();
  }

  void code_windows(const WindowCodes& call, Workspace& workspace) const override {
    if constexpr (kServesAllDtypes) run_window_codes(call, workspace);
  }

  static constexpr bool kServesAllDtypes = Dtype::SAFE_OPS_DTYPE == kLightestUnit;
};

constexpr Kernels kKernels{};

}  // namespace

template <>
const Backend& kernels<Isa::SAFE_OPS_ISA, Dtype::SAFE_OPS_DTYPE>() {
  return kKernels;
}

}  // namespace safe_ops::cpu

#if defined(SAFE_OPS_TARGET) && defined(__clang__)
#pragma clang attribute pop
#endif
