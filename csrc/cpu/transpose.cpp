#include "transpose.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "../math/integers.h"
#include "threads.h"

namespace safe_ops::cpu {
namespace {

// A tile goes through a buffer, so that both arrays are moved in runs of several cache lines. Their own strides are
// often powers of two, at which the lines of a column would push each other out of the cache.
template <class T>
struct Transposition {
  typedef T V __attribute__((vector_size(16)));
  static constexpr int64_t kLanes = sizeof(V) / sizeof(T), kTileElements = 16384 / sizeof(T), kSide = 64;

  const T* from;
  T* to;
  int64_t rows, columns;
  int64_t height = std::min(rows, kTileElements / std::min(round_up(columns, kLanes), kSide) / kLanes * kLanes);
  int64_t width = std::min(columns, kTileElements / round_up(height, kLanes) / kLanes * kLanes);

  template <size_t half, size_t... lane>
  SAFE_OPS_INLINE static V zip(V a, V b, std::index_sequence<lane...>) {
    return V{(lane % 2 ? b : a)[half * kLanes / 2 + lane / 2]...};
  }

  SAFE_OPS_INLINE static void square(const T* source, int64_t source_gap, T* target, int64_t target_gap) {
    V lines[kLanes], zipped[kLanes];
#pragma GCC unroll 8
    for (int i = 0; i < kLanes; ++i) std::memcpy(lines + i, source + i * source_gap, sizeof(V));
#pragma GCC unroll 3
    for (int round = 1; round < kLanes; round *= 2) {
#pragma GCC unroll 4
      for (int i = 0; i < kLanes / 2; ++i) {
        zipped[2 * i] = zip<0>(lines[i], lines[i + kLanes / 2], std::make_index_sequence<kLanes>());
        zipped[2 * i + 1] = zip<1>(lines[i], lines[i + kLanes / 2], std::make_index_sequence<kLanes>());
      }
      std::memcpy(lines, zipped, sizeof lines);
    }
#pragma GCC unroll 8
    for (int i = 0; i < kLanes; ++i) std::memcpy(target + i * target_gap, lines + i, sizeof(V));
  }

  int64_t tiles() const { return ceil_div(rows, height) * ceil_div(columns, width); }

  void run(int64_t index) const {
    const int64_t start = index / tiles() * rows * columns, across = ceil_div(columns, width);
    const int64_t top = index % tiles() / across * height, left = index % across * width;
    const int64_t tall = std::min(height, rows - top), wide = std::min(width, columns - left);
    const T* const source = from + start + top * columns + left;
    alignas(64) T buffer[kTileElements];
    const int64_t whole_rows = tall - tall % kLanes, whole_columns = wide - wide % kLanes;
    for (int64_t r = 0; r < whole_rows; r += kLanes) {
      for (int64_t c = 0; c < whole_columns; c += kLanes)
        square(source + r * columns + c, columns, buffer + c * tall + r, tall);
    }
    for (int64_t c = 0; c < wide; ++c) {
      for (int64_t r = c < whole_columns ? whole_rows : 0; r < tall; ++r)
        buffer[c * tall + r] = source[r * columns + c];
    }
    T* const target = to + start + left * rows + top;
    if (tall == rows) return void(std::memcpy(target, buffer, wide * tall * sizeof(T)));
    for (int64_t c = 0; c < wide; ++c) std::memcpy(target + c * rows, buffer + c * tall, tall * sizeof(T));
  }
};

template <class T>
void transpose_as(const void* from, void* to, int64_t count, int64_t rows, int64_t columns) {
  const Transposition<T> work{static_cast<const T*>(from), static_cast<T*>(to), rows, columns};
  const Task task = [](const void* context, int64_t begin, int64_t end, int) {
    for (; begin < end; ++begin) static_cast<const Transposition<T>*>(context)->run(begin);
  };
  run_parallel(count * work.tiles(), task, &work);
}

}  // namespace

void transpose(const void* from, void* to, int element_bytes, int64_t count, int64_t rows, int64_t columns) {
  const auto run = element_bytes == 2   ? transpose_as<uint16_t>
                   : element_bytes == 4 ? transpose_as<uint32_t>
                                        : transpose_as<uint64_t>;
  run(from, to, count, rows, columns);
}

}  // namespace safe_ops::cpu
