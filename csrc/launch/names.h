// What each activation is called: by the dispatcher, in the names of autograd nodes and in the profiler.
#pragma once

#include <c10/util/Exception.h>

#include <string_view>

#include "../math/activations.h"

namespace safe_ops {

struct Names {
  const char* op;
  const char* node;
  const char* profiled[2];      // with a new result, and in place
  const char* profiled_add[2];  // likewise, after an add
  int parameters;
};

#define SAFE_OPS_ROW(kind, name, count, ...) \
  {name, #kind, {"safe_ops::" name, "safe_ops::" name "_"}, {"safe_ops::add_" name, "safe_ops::add_" name "_"}, count},
inline constexpr Names kNames[] = {{"none", "", {}, {"safe_ops::add", "safe_ops::add_"}, 0},
                                   SAFE_OPS_ACTIVATIONS(SAFE_OPS_ROW)};
#undef SAFE_OPS_ROW

constexpr const Names& names_of(Act kind) {
  return kNames[int(kind)];
}

inline Act parse_kind(std::string_view op) {
  for (const Names& names : kNames) {
    if (op == names.op) return Act(&names - kNames);
  }
  TORCH_CHECK_VALUE(false, "unknown activation '", op, "'");
}

}  // namespace safe_ops
