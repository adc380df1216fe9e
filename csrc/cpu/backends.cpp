#include "backends.h"

namespace safe_ops::cpu {
namespace {

// A build at the first import serves one machine, and names its instruction set. Any other has them all.
constexpr bool is_built([[maybe_unused]] Isa isa) {
#if defined(SAFE_OPS_ONLY_ISA)
  return isa == Isa::SAFE_OPS_ONLY_ISA;
#elif defined(__x86_64__)
  return true;
#else
  return isa == Isa::baseline;
#endif
}

bool can_run(Isa isa) {
#ifdef __x86_64__
  // Every processor with AVX2 and FMA has F16C, which not every compiler can ask about.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2");
  if (isa == Isa::avx2) return avx2;
  if (isa == Isa::avx512) {
    return avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  }
#endif
  return isa == Isa::baseline;
}

template <Isa isa>
class ByDtype final : public Backend {
 public:
  explicit ByDtype(const char* name) : name_(name) {}

  const char* name() const override { return name_; }
  void forward(const Forward& call, Workspace& workspace) const override { of(call.dtype).forward(call, workspace); }
  void backward(const Backward& call, Workspace& workspace) const override { of(call.dtype).backward(call, workspace); }
  void loss(const Loss& call, Workspace& workspace) const override { of(call.dtype).loss(call, workspace); }

  void program(const Program& call, Workspace& workspace) const override { of(kLightestUnit).program(call, workspace); }

  void code_windows(const WindowCodes& call, Workspace& workspace) const override {
    of(kLightestUnit).code_windows(call, workspace);
  }

  bool upsample(const Upsample& call, Workspace& workspace) const override {
    return of(call.dtype).upsample(call, workspace);
  }

  bool max_pool(const MaxPool& call, Workspace& workspace) const override {
    return of(call.dtype).max_pool(call, workspace);
  }

  void normalize(const Forward& call, const Norm& norm, Workspace& workspace) const override {
    of(call.dtype).normalize(call, norm, workspace);
  }

  void moments(Dtype dtype, Shape shape, const void* x, double* out, Workspace& workspace) const override {
    of(dtype).moments(dtype, shape, x, out, workspace);
  }

 private:
  static const Backend& of(Dtype dtype) {
    switch (dtype) {
      case Dtype::Float:
        return kernels<isa, Dtype::Float>();
      case Dtype::Double:
        return kernels<isa, Dtype::Double>();
      case Dtype::BFloat16:
        return kernels<isa, Dtype::BFloat16>();
      case Dtype::Half:
        return kernels<isa, Dtype::Half>();
    }
    __builtin_unreachable();
  }

  const char* name_;
};

template <Isa isa>
void add_if_supported(std::vector<const Backend*>& found, const char* name) {
  if constexpr (is_built(isa)) {
    static const ByDtype<isa> backend(name);
    if (can_run(isa)) found.push_back(&backend);
  }
}

}  // namespace

std::vector<const Backend*> supported_backends() {
  std::vector<const Backend*> found;
  add_if_supported<Isa::avx512>(found, "avx512");
  add_if_supported<Isa::avx2>(found, "avx2");
  add_if_supported<Isa::baseline>(found, "baseline");
  return found;
}

}  // namespace safe_ops::cpu
