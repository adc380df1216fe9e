#pragma once

#include <vector>

#include "../backend.h"

namespace safe_ops::cpu {

// The CPU back ends that this processor can run, fastest first.
std::vector<const Backend*> supported_backends();

}  // namespace safe_ops::cpu
