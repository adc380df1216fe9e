// This folder holds every difference between PyTorch versions, and every reach past its headers' public interface.
#pragma once

#include <torch/version.h>

#define SAFE_OPS_TORCH_AT_LEAST(major, minor) (TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= major * 100 + minor)

namespace safe_ops::compat {
namespace {

// An explicit instantiation may name a private member, which lets it out as `member(Name())`.
template <class Name, class Pointer, Pointer pointer>
struct Expose {
  [[maybe_unused]] friend Pointer member(Name) { return pointer; }
};

}  // namespace
}  // namespace safe_ops::compat
