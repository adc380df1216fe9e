// Max-pooling's indices, and the bytes that stand for them.
//
// An index counts the cells of a whole plane. Less that of its window's corner, it is an offset whose digits are small
// but whose radices are the plane's sizes. Giving them the window's sizes as radices makes it fit in a byte.
//
// Code 0 is for index 0, which a GPU's kernel gives to a window that has nothing above -inf, wherever that lies.
#pragma once

#include "portable.h"

namespace safe_ops {

// One dimension of a pooling.
struct Window {
  int64_t input = 1, output = 1, kernel = 1, stride = 1, padding = 0, dilation = 1;

  SAFE_OPS_INLINE int64_t span() const { return (kernel - 1) * dilation + 1; }
  SAFE_OPS_INLINE int start(int place) const { return place * int(stride) - int(padding); }
};

// Indices lie as a contiguous [outer, depth, height, width, inner] array. Give `indices` and `codes` both.
struct WindowCodes {
  static constexpr int kLargestOffset = 1 << 21;  // up to which a float divides exactly

  // A digit's step before and after it is narrowed.
  struct Radix {
    int wide = 1, narrow = 1;
  };

  Window depth, height, width;
  Radix radices[2];  // from the inside out
  int64_t outer = 1, inner = 1;
  bool encodes = false;
  int64_t* indices = nullptr;
  uint8_t* codes = nullptr;

  SAFE_OPS_INLINE int64_t rows() const { return outer * depth.output * height.output; }
  SAFE_OPS_INLINE int64_t numel() const { return rows() * width.output * inner; }

  SAFE_OPS_INLINE int corner_of_row(int d, int h) const {
    return (depth.start(d) * int(height.input) + height.start(h)) * int(width.input);
  }

  SAFE_OPS_INLINE uint8_t encode(int index, int corner) const {
    const int offset = changed(index - corner, radices[0].wide, radices[0].narrow);
    return index == 0 ? 0 : uint8_t(1 + changed(offset, radices[1].wide, radices[1].narrow));
  }

  SAFE_OPS_INLINE int decode(int code, int corner) const {
    const int offset = changed(code - 1, radices[1].narrow, radices[1].wide);
    return code == 0 ? 0 : corner + changed(offset, radices[0].narrow, radices[0].wide);
  }

  // Vectors and GPUs have no division of integers.
  SAFE_OPS_INLINE static int changed(int number, int from, int to) {
    return number + int((float(number) + 0.5f) * (1 / float(from))) * (to - from);
  }
};

}  // namespace safe_ops
