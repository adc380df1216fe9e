#include "devices.h"

#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <array>
#include <atomic>
#include <limits>

#include "../cpu/backends.h"

namespace safe_ops {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;

constexpr DispatchKeySet kOrdinaryKeys{
    DispatchKey::CPU,         DispatchKey::CUDA,           DispatchKey::XPU,          DispatchKey::MPS,
    DispatchKey::AutogradCPU, DispatchKey::AutocastCPU,    DispatchKey::AutocastCUDA, DispatchKey::AutocastXPU,
    DispatchKey::AutocastMPS, DispatchKey::ADInplaceOrView};

struct Slot {
  std::atomic<const Backend*> backend{nullptr};
  std::atomic<bool> open{backend != nullptr};
  std::atomic<Preparer> prepare{nullptr};
};

const std::vector<const Backend*> cpu_backends = cpu::supported_backends();
Slot cpu_slot{cpu_backends.empty() ? nullptr : cpu_backends.front()};
std::array<Slot, std::numeric_limits<c10::DeviceIndex>::max() + 1> cuda_slots;

Slot* slot_for(c10::Device device) {
  if (device.is_cpu()) return &cpu_slot;
  return device.is_cuda() && device.has_index() ? &cuda_slots.at(device.index()) : nullptr;
}

thread_local const AsIfIntercepted* as_if = nullptr;

}  // namespace

const Backend* backend_for(c10::Device device) {
  const Slot* slot = slot_for(device);
  return slot ? slot->backend.load() : nullptr;
}

void set_backend(c10::Device device, const Backend* backend) {
  Slot* slot = slot_for(device);
  TORCH_CHECK_VALUE(slot, "safe_ops has back ends for the CPU and for numbered CUDA devices, not for ", device);
  if (backend) slot->backend = backend;
  slot->open = backend != nullptr;
}

bool is_open(c10::Device device) {
  const Slot* slot = slot_for(device);
  return slot && slot->open;
}

bool opens(c10::Device device) {
  Slot* slot = slot_for(device);
  if (!slot) return false;
  if (const Preparer prepare = slot->prepare; prepare && prepare(device)) slot->prepare = nullptr;
  return slot->open;
}

void on_first_use(c10::DeviceType type, Preparer prepare) {
  if (type == c10::kCPU) {
    cpu_slot.prepare = prepare;
  } else {
    for (Slot& slot : cuda_slots) slot.prepare = prepare;
  }
}

bool is_ordinary(const Tensor& tensor) {
  return (tensor.key_set() | kOrdinaryKeys) == kOrdinaryKeys && tensor.has_storage();
}

bool has_ordinary_storage(const Tensor& tensor) {
  constexpr DispatchKeySet allowed = kOrdinaryKeys | DispatchKeySet{DispatchKey::Conjugate, DispatchKey::Negative};
  return (tensor.key_set() | allowed) == allowed && tensor.has_storage();
}

bool is_intercepted() {
  DispatchKeySet harmless = c10::default_included_set;
  if (as_if) {
    if (as_if->intercepted_) return true;
    if (c10::impl::TorchDispatchModeTLS::stack_len() <= as_if->modes_) harmless = harmless | c10::python_ks;
  }
  return (c10::impl::tls_local_dispatch_key_set().included_ | harmless) != harmless;
}

AsIfIntercepted::AsIfIntercepted(bool intercepted)
    : outer_(std::exchange(as_if, this)),
      intercepted_(intercepted),
      modes_(c10::impl::TorchDispatchModeTLS::stack_len()) {}

AsIfIntercepted::~AsIfIntercepted() {
  as_if = outer_;
}

bool has_kernel(const Tensor& tensor) {
  const auto dtype = tensor.scalar_type();
  return !is_intercepted() && is_ordinary(tensor) &&
         (dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf || dtype == at::kDouble) &&
         opens(tensor.device()) && !tensor._fw_grad(0).defined();
}

}  // namespace safe_ops
