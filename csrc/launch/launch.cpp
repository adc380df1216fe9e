#include "launch.h"

#include <atomic>

#include "../compat/streams.h"
#include "../cuda/plans.h"

namespace safe_ops {
namespace {

std::atomic<int64_t> launches{0}, moved{0};

// Of that many passes over a call's tensors, and that many over its mask.
template <class Call>
double bytes_of(const Call& call, int passes, int masks = 0) {
  return call.shape.numel() * (passes * cuda::element_bytes(call.dtype) + masks / 8.0);
}

double bytes_of(const Forward& call) {
  return bytes_of(call, call.stage_count + bool(call.residual) + 1, bool(call.mask));
}

double bytes_of(const Backward& call) {
  const bool sums = !call.totals && call.stage.constants && (call.training || call.dweight || call.dbias);
  const int reads = sums + (call.dx || call.dresidual), inputs = 1 + bool(call.stage.x) + bool(call.residual);
  return bytes_of(call, reads * inputs + bool(call.dx) + bool(call.dresidual), call.mask ? reads : 0);
}

}  // namespace

Launch::Launch(c10::Device device) : device_(device) {
  if (device.is_cpu()) return;
  guard_.reset_device(device);
  stream = compat::native_handle(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
}

void Launch::forward(const Forward& call) {
  next(bytes_of(call)).forward(call, *this);
}

void Launch::normalize(const Forward& call, const Norm& norm) {
  next(bytes_of(call) + bytes_of(call, norm.training && !norm.moments)).normalize(call, norm, *this);
}

void Launch::backward(const Backward& call) {
  next(bytes_of(call)).backward(call, *this);
}

void Launch::moments(Dtype dtype, Shape shape, const void* x, double* out) {
  next(shape.numel() * cuda::element_bytes(dtype)).moments(dtype, shape, x, out, *this);
}

void Launch::loss(const Loss& call) {
  next(bytes_of(call, call.dx ? 2 : 1)).loss(call, *this);
}

void Launch::program(const Program& call, double bytes) {
  next(bytes).program(call, *this);
}

void Launch::code_windows(const WindowCodes& call) {
  next(call.numel() * (sizeof *call.indices + sizeof *call.codes)).code_windows(call, *this);
}

bool Launch::max_pool(const MaxPool& call) {
  return next().max_pool(call, *this);
}

bool Launch::upsample(const Upsample& call) {
  return next().upsample(call, *this);
}

int64_t Launch::bytes_moved() {
  return moved;
}

int64_t Launch::count() {
  return launches;
}

const Backend& Launch::next(double bytes) {
  const Backend* backend = backend_for(device_);
  TORCH_CHECK(backend, "safe_ops has no back end for ", device_);
  launches.fetch_add(1, std::memory_order_relaxed);
  if (!device_.is_cpu()) moved.fetch_add(int64_t(bytes), std::memory_order_relaxed);
  return *backend;
}

void* Launch::allocate(size_t bytes) {
  const size_t padded = round_up(int64_t(bytes), kScratchAlignment);
  if (device_.is_cpu() && used_ + padded <= stack_.size()) return stack_.data() + std::exchange(used_, used_ + padded);
  return blocks_.emplace_back(empty_vector(int64_t(bytes), at::kByte, device_)).mutable_data_ptr();
}

}  // namespace safe_ops
