// Memory for the checks. The stand-in fails a kernel that reaches outside a buffer. Each starts as NaN, so that what is
// not written shows.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <memory>
#include <new>
#include <vector>

#include "../../../csrc/backend.h"
#include "../controls.h"

using namespace safe_ops;
using Values = std::vector<double>;

struct Format {
  Dtype dtype;
  int bytes, digits, min_exponent;

  double epsilon() const { return std::ldexp(1, 1 - digits); }
  double smallest() const { return std::ldexp(1, min_exponent - digits); }

  double round(double value) const {
    if (!std::isfinite(value) || value == 0) return value;
    const int unit = std::max(std::ilogb(value) + 1, min_exponent) - digits;
    const double rounded = std::ldexp(std::rint(std::ldexp(value, -unit)), unit);
    return std::ilogb(rounded) > 2 - min_exponent ? rounded * INFINITY : rounded;
  }
};

constexpr Format kFloat32 = {Dtype::Float, 4, 24, -125};
constexpr Format kFloat64 = {Dtype::Double, 8, 53, -1021};
constexpr Format kBFloat16 = {Dtype::BFloat16, 2, 8, -125};
constexpr Format kFloat16 = {Dtype::Half, 2, 11, -13};

class Bytes {
 public:
  // Starts `offset` bytes past a multiple of 64.
  explicit Bytes(size_t size, size_t offset = 0) : size_(size), memory_(nullptr, Free{offset}) {
    void* memory;
    if (posix_memalign(&memory, 64, offset + size)) throw std::bad_alloc();
    memory_.reset(static_cast<uint8_t*>(std::memset(memory, 0xff, offset + size)));
    standin_allow(data(), size);
  }

  uint8_t* data() const { return memory_.get() + memory_.get_deleter().offset; }
  bool operator==(const Bytes& other) const {
    return size_ == other.size_ && !std::memcmp(data(), other.data(), size_);
  }

 private:
  struct Free {
    size_t offset;
    void operator()(uint8_t* memory) const {
      standin_forbid(memory + offset);
      std::free(memory);
    }
  };
  size_t size_;
  std::unique_ptr<uint8_t, Free> memory_;
};

// The conversions share no code with the kernels or with the interpreter.
struct Tensor : Bytes {
  Format format;
  int64_t size;

  Tensor(const Format& format, int64_t size, int offset = 0)
      : Bytes(size * format.bytes, offset * format.bytes), format(format), size(size) {}

  Tensor(const Format& format, const Values& values, int offset = 0) : Tensor(format, values.size(), offset) {
    for (int64_t i = 0; i < size; ++i) set(i, values[i]);
  }

  double* doubles() const { return reinterpret_cast<double*>(data()); }

  double operator[](int64_t i) const {
    if (format.bytes == 8) return doubles()[i];
    if (format.bytes == 4) return reinterpret_cast<float*>(data())[i];
    const int bits = reinterpret_cast<uint16_t*>(data())[i], one = 1 << (format.digits - 1);
    const int exponent = (bits & 0x7fff) / one, fraction = bits % one;
    const double size = exponent == 0x7fff / one ? (fraction ? NAN : INFINITY)
                        : exponent               ? std::ldexp(one + fraction, exponent - 1) * format.smallest()
                                                 : fraction * format.smallest();
    return bits & 0x8000 ? -size : size;
  }

  void set(int64_t i, double value) {
    if (format.bytes == 8) {
      doubles()[i] = value;
    } else if (format.bytes == 4) {
      reinterpret_cast<float*>(data())[i] = float(value);
    } else {
      reinterpret_cast<uint16_t*>(data())[i] =
          uint16_t(encode(std::fabs(format.round(value))) | std::signbit(value) << 15);
    }
  }

 private:
  int encode(double size) const {
    const int one = 1 << (format.digits - 1);
    if (!std::isfinite(size)) return std::isnan(size) ? 0x7fff : 0x8000 - one;
    const int binade = size ? std::max(std::ilogb(size) + 1 - format.min_exponent, 0) : 0;
    return binade * one + int(std::ldexp(size / format.smallest(), -binade));
  }
};

struct Mask : Bytes {
  explicit Mask(int64_t numel) : Bytes(mask_bytes(numel), 4) {}
  bool operator[](int64_t i) const { return data()[i / 8] >> i % 8 & 1; }
};

struct Scratch final : Workspace {
  void* allocate(size_t bytes) override { return blocks.emplace_back(bytes).data(); }
  std::vector<Bytes> blocks;
};
