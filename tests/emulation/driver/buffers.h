// Memory for the checks. Each buffer ends where its allocation does, so that ASan sees any overrun, and
// starts as NaN, so that what is not written shows.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <memory>
#include <new>
#include <vector>

#include "../controls.h"

using namespace safe_ops;
using Values = std::vector<double>;

struct Format {
  const char* name;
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

constexpr Format kFloat32 = {"float32", Dtype::Float, 4, 24, -125};
constexpr Format kFloat64 = {"float64", Dtype::Double, 8, 53, -1021};
constexpr Format kBFloat16 = {"bfloat16", Dtype::BFloat16, 2, 8, -125};
constexpr Format kFloat16 = {"float16", Dtype::Half, 2, 11, -13};

class Bytes {
 public:
  // Starts `offset` bytes past a multiple of 64.
  explicit Bytes(size_t size, size_t offset = 0) : size_(size), offset_(offset) {
    void* memory;
    if (posix_memalign(&memory, 64, offset + size)) throw std::bad_alloc();
    memory_.reset(static_cast<uint8_t*>(std::memset(memory, 0xff, offset + size)));
  }

  uint8_t* data() const { return memory_.get() + offset_; }
  bool operator==(const Bytes& other) const {
    return size_ == other.size_ && !std::memcmp(data(), other.data(), size_);
  }

  // ASan cannot watch these bytes, because they belong to the allocation.
  bool lead_is_untouched() const {
    return std::all_of(memory_.get(), data(), [](uint8_t byte) { return byte == 0xff; });
  }

 private:
  struct Free {
    void operator()(void* memory) const { std::free(memory); }
  };
  std::unique_ptr<uint8_t, Free> memory_;
  size_t size_, offset_;
};

// The conversions share no code with the kernels or with the stand-in headers.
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
