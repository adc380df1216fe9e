#include "launch.h"

#include <atomic>

#include "../compat/streams.h"

namespace safe_ops {
namespace {

std::atomic<int64_t> launches{0};

}  // namespace

Launch::Launch(c10::Device device) : device_(device) {
  if (device.is_cpu()) return;
  guard_.reset_device(device);
  stream = compat::native_handle(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
}

void Launch::forward(const Forward& call) {
  next().forward(call, *this);
}

void Launch::normalize(const Forward& call, const Norm& norm) {
  next().normalize(call, norm, *this);
}

void Launch::backward(const Backward& call) {
  next().backward(call, *this);
}

void Launch::moments(Dtype dtype, Shape shape, const void* x, double* out) {
  next().moments(dtype, shape, x, out, *this);
}

void Launch::loss(const Loss& call) {
  next().loss(call, *this);
}

void Launch::program(const Program& call) {
  next().program(call, *this);
}

void Launch::code_windows(const WindowCodes& call) {
  next().code_windows(call, *this);
}

bool Launch::max_pool(const MaxPool& call) {
  return next().max_pool(call, *this);
}

int64_t Launch::count() {
  return launches;
}

const Backend& Launch::next() {
  const Backend* backend = backend_for(device_);
  TORCH_CHECK(backend, "safe_ops has no back end for ", device_);
  launches.fetch_add(1, std::memory_order_relaxed);
  return *backend;
}

void* Launch::allocate(size_t bytes) {
  const size_t padded = round_up(int64_t(bytes), kScratchAlignment);
  if (device_.is_cpu() && used_ + padded <= stack_.size()) return stack_.data() + std::exchange(used_, used_ + padded);
  return blocks_.emplace_back(empty_vector(int64_t(bytes), at::kByte, device_)).mutable_data_ptr();
}

}  // namespace safe_ops
