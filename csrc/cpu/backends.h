// The CPU's back ends, one for each instruction set.
#pragma once

#include <vector>

#include "../backend.h"

namespace safe_ops::cpu {

// The kernels that have no dtype of their own are compiled with those of this one.
constexpr Dtype kLightestUnit = Dtype::Half;

enum class Isa { baseline, avx2, avx512 };

// The kernels of one instruction set for one dtype. Each is a translation unit of its own: see isa.h.
template <Isa isa, Dtype dtype>
const Backend& kernels();

// The back ends that were built and that this processor can run, fastest first.
std::vector<const Backend*> supported_backends();

}  // namespace safe_ops::cpu
