// Putting a kernel in front of stock's autograd kernel for an ATen operator.
//
// Such kernels are registered on first need and then stay, because the dispatcher's table cannot be changed safely
// while other threads use it. Where they have nothing to do, they pass the call on unchanged.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

namespace safe_ops::intercept {

// Stock registers its autograd kernels for all back ends at once, and ours take the CPU's and the GPU's entries.
// The entry for "other" back ends still leads to stock's, which goes on by the tensors' real back end. While it
// traces, PyTorch has Python kernels for some operators, which one of ours in front must not hide.
inline c10::DispatchKeySet to_stock(c10::DispatchKeySet keys) {
  return (keys & c10::after_autograd_keyset.add(c10::DispatchKey::PythonDispatcher))
      .add(c10::DispatchKey::AutogradOther);
}

inline torch::Library& library_at(c10::DispatchKey key, const char* name_space = "aten") {
  return *new torch::Library(torch::Library::IMPL, name_space, key, __FILE__, __LINE__);
}

// A library whose kernels run just before the back end's, on any device, and in inference mode too.
inline torch::Library& below_autograd() {
  return library_at(c10::DispatchKey::BackendSelect);
}

inline c10::DispatchKeySet to_backend(c10::DispatchKeySet keys) {
  return keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
}

inline bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

inline bool is_real(const c10::Scalar& number) {
  return !number.isSymbolic() && !number.isComplex() && !number.isBoolean();
}

inline bool is_one(const c10::Scalar& number) {
  return is_real(number) && number.equal(1);
}

// What the files of this folder share.
void around_write(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack);
void announce_writes(const c10::OperatorHandle& op, const torch::jit::Stack& stack);
bool activate_in_inference(const c10::OperatorHandle& op, torch::jit::Stack& stack);  // false leaves the call to stock
void observe_readers(torch::Library& below);
void observe_writers(torch::Library& below);
void observe_unread(bool writers);
void observe_views();
void route_stock_ops();
void route_arithmetic(torch::Library& below);
at::Tensor add_in_chain(c10::DispatchKeySet keys, const at::Tensor& self, const at::Tensor& other,
                        const c10::Scalar& alpha);

template <class Register>
bool register_in_front(Register add_kernels) {
  using Key = c10::DispatchKey;
  // The devices of is_ordinary(), as far as this torch is built for them. ROCm goes by CUDA's name.
  for (const auto& [device, key] : {std::pair(c10::kCPU, Key::AutogradCPU),
                                    {c10::kCUDA, Key::AutogradCUDA},
                                    {c10::kXPU, Key::AutogradXPU},
                                    {c10::kMPS, Key::AutogradMPS}}) {
    if (c10::impl::hasDeviceGuardImpl(device)) add_kernels(library_at(key));
  }
  return true;
}

}  // namespace safe_ops::intercept
