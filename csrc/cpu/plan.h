// How a tensor is cut up and walked. Included through isa.h.
//
//   Flat     there are no per-channel constants.
//   Planes   each channel comes in runs of `inner` elements, and its constants are broadcast.
//   Columns  the channels change within a vector. The tensor is read as rows of `width` elements, and the
//            constants are laid out as one such row. Narrow rows are joined, so that vectors stay full.
//
// Sums are taken over slices, and the slices combined in order and in double. The slices depend on the shape
// alone, so the number of threads never changes a result.
#pragma once

#include "lanes.h"

namespace safe_ops::cpu {
namespace {

enum class Walk { Flat, Planes, Columns };

constexpr int64_t kParallelElements = 1 << 15;  // below this, waking the threads costs more than it saves
constexpr int64_t kSliceElements = 8192;        // of one channel: few enough to add up in float
constexpr int64_t kSliceRows = 256;             // likewise, for columns
constexpr int64_t kMaxGroup = 64;

constexpr int64_t ceil_div(int64_t a, int64_t b) {
  return (a + b - 1) / b;
}

constexpr int64_t round_up(int64_t a, int64_t multiple) {
  return ceil_div(a, multiple) * multiple;
}

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
};

// Planes: the samples `rows`, and the part `span` of each plane. Columns: the rows alone.
struct Slice {
  Range rows, span;
};

struct Plan {
  Shape shape;
  Walk walk = Walk::Flat;
  int64_t numel;
  int threads;
  int64_t width = 0;  // the length of a table's row: channels, or columns
  int64_t group = 0;  // channels handled together
  int64_t rows = 0, slice_rows = 0, pieces = 1, slices = 0;

  Plan(Shape shape_, bool has_channels) : shape(shape_), numel(shape_.numel()) {
    threads = numel < kParallelElements ? 1 : thread_count();
    if (!has_channels) return;
    if (shape.inner >= 8) {
      walk = Walk::Planes;
      width = shape.channels;
      // Enough neighbouring planes to make a run that the prefetcher can follow, in whole bytes of a mask.
      group = 1;
      while (group < kMaxGroup && (group * shape.inner < 1024 || group * shape.inner % 8)) group *= 2;
      rows = shape.outer;
      pieces = ceil_div(shape.inner, kSliceElements);
      slice_rows = std::clamp<int64_t>(kSliceElements / shape.inner, 1, 64);
    } else {
      walk = Walk::Columns;
      group = shape.channels;
      width = shape.channels * shape.inner;
      while (width * 64 <= numel && (width < 128 || (width % 16 && width < 1024))) width *= 2;
      rows = ceil_div(numel, width);
      const int64_t wanted = std::max(ceil_div(rows, kSliceRows), std::min<int64_t>(numel >> 15, rows / 64));
      slice_rows = round_up(ceil_div(rows, wanted > 1 ? round_up(wanted, 2) : 1), 4);
    }
    slices = ceil_div(rows, slice_rows) * pieces;
  }

  int64_t groups() const { return ceil_div(shape.channels, group); }
  Range channels_of(int64_t g) const { return {g * group, std::min((g + 1) * group, shape.channels)}; }

  Slice slice(int64_t index) const {
    const int64_t row = index / pieces * slice_rows;
    const int64_t length = round_up(ceil_div(shape.inner, pieces), 16), start = index % pieces * length;
    return {{row, std::min(row + slice_rows, rows)}, {start, std::min(start + length, shape.inner)}};
  }

  // How many values of each channel lie in a slice.
  int64_t count(const Slice& s) const {
    if (walk == Walk::Planes) return s.rows.size() * s.span.size();
    return (std::min(s.rows.end * width, numel) - s.rows.begin * width) / shape.channels;
  }

  // Calls task(range, thread) for one share of [0, count) on each thread.
  template <class F>
  void parallel(int64_t count, const F& task) const {
    if (threads == 1 || count == 1) return task(Range{0, count}, 0);
    const Task run = [](const void* f, int64_t begin, int64_t end, int thread) {
      (*static_cast<const F*>(f))(Range{begin, end}, thread);
    };
    run_parallel(count, run, &task);
  }

  // Calls apply(elements) on each thread. The shares begin on cache lines, of the mask too.
  template <class Apply>
  void spread(const Apply& apply) const {
    constexpr int64_t unit = 512;
    parallel(ceil_div(numel, unit), [&](Range r, int) { apply(Range{r.begin * unit, std::min(r.end * unit, numel)}); });
  }

  // sum(channels, slice, thread) for all slices, then finish(channels), then apply(elements). Where the threads
  // can share out the channels evenly, each takes a group through all three steps while it is in the cache.
  template <class Sum, class Finish, class Apply>
  void sum_then_apply(bool writes_mask, const Sum& sum, const Finish& finish, const Apply& apply) const {
    const int64_t sample = shape.channels * shape.inner;
    const bool even = groups() % threads == 0 || groups() >= 8 * threads;
    if (walk == Walk::Planes && even && !(writes_mask && sample % 8)) {
      parallel(groups(), [&](Range share, int thread) {
        for (int64_t g = share.begin; g < share.end; ++g) {
          const Range channels = channels_of(g);
          for (int64_t s = 0; s < slices; ++s) sum(channels, s, thread);
          finish(channels);
          for (int64_t start = 0; start < numel; start += sample) {
            apply(Range{start + channels.begin * shape.inner, start + channels.end * shape.inner});
          }
        }
      });
      return;
    }
    parallel(slices * groups(), [&](Range share, int thread) {
      for (int64_t i = share.begin; i < share.end; ++i) sum(channels_of(i % groups()), i / groups(), thread);
    });
    if (slices * shape.channels < 4096) {
      finish(Range{0, shape.channels});
    } else {
      parallel(shape.channels, [&](Range channels, int) { finish(channels); });
    }
    spread(apply);
  }
};

template <class T>
T* allocate(Workspace& workspace, int64_t count) {
  return static_cast<T*>(workspace.allocate(count * sizeof(T)));
}

// Scratch for each thread, pages apart: a prefetcher that strays into a neighbour's lines takes them from it.
template <class T>
class PerThread {
 public:
  PerThread(const Plan& plan, int64_t count, Workspace& workspace)
      : stride_(plan.threads > 1 ? round_up(count + 8192 / sizeof(T), 16) : count),
        data_(allocate<T>(workspace, stride_ * (plan.threads - 1) + count)) {}

  T* operator[](int thread) const { return data_ + stride_ * thread; }

 private:
  int64_t stride_;
  T* data_;
};

// `kRows` per-channel constants, laid out for a plan's walk.
template <class S, int kRows>
struct Table {
  using Real = typename S::Real;
  using V = typename S::V;
  Real* data = nullptr;
  int64_t stride = 0;

  // The padding lets a last vector be read whole, and keeps the rows off each other's cache sets.
  static int64_t stride_for(const Plan& plan) { return round_up(plan.width, 16) + 16; }

  Table() = default;
  Table(const Plan& plan, Real* memory) : data(memory), stride(stride_for(plan)) {
    for (int r = 0; r < kRows; ++r) std::fill(row(r) + plan.width, row(r + 1), Real(0));
  }
  Table(const Plan& plan, Workspace& workspace) : Table(plan, allocate<Real>(workspace, kRows * stride_for(plan))) {}

  SAFE_OPS_INLINE Real* row(int r) const { return data + r * stride; }

  // Copies some channels of the first `rows` rows of a [rows][channels] array.
  void fill(const Plan& plan, Range channels, const void* source, int rows = kRows, int first_row = 0) const {
    const int64_t inner = plan.walk == Walk::Columns ? plan.shape.inner : 1;
    for (int r = 0; r < rows; ++r) {
      const Real* from = static_cast<const Real*>(source) + r * plan.shape.channels;
      for (Real* to = row(first_row + r); to < row(first_row + r) + plan.width; to += plan.shape.channels * inner) {
        if (inner == 1) {
          std::copy(from + channels.begin, from + channels.end, to + channels.begin);
        } else {
          for (int64_t c = channels.begin; c < channels.end; ++c) std::fill_n(to + c * inner, inner, from[c]);
        }
      }
    }
  }

  SAFE_OPS_INLINE void broadcast(int64_t channel, V* k) const {
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) k[r] = S::splat(row(r)[channel]);
  }

  SAFE_OPS_INLINE void load(int64_t column, V* k) const {
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) k[r] = read<V>(row(r) + column);
  }
};

// Calls body(lanes, constants) for each vector of `elements`, in order.
template <Walk walk, bool hot, class S, int kRows, class Body, class Pause = Nothing>
SAFE_OPS_INLINE void traverse(const Plan& plan, const Table<S, kRows> table, Range elements, Body body,
                              Pause pause = {}) {
  typename S::V k[kRows] = {};
  const int64_t numel = plan.numel, end = elements.end;
  int64_t at = elements.begin;
  if constexpr (walk == Walk::Flat) {
    each_vector<S, hot>(at, end, numel, [&](auto lanes) SAFE_OPS_LAMBDA { body(lanes, k); }, pause);
  } else if constexpr (walk == Walk::Planes) {
    const int64_t inner = plan.shape.inner, channels = plan.shape.channels, plane = at / inner;
    for (int64_t c = plane % channels, stop = (plane + 1) * inner; at < end; at = stop, stop += inner) {
      table.broadcast(c, k);
      each_vector<S, hot>(at, std::min(stop, end), numel, [&](auto lanes) SAFE_OPS_LAMBDA { body(lanes, k); }, pause);
      if (++c == channels) c = 0;
    }
  } else {
    const int64_t width = plan.width;
    for (int64_t row = at - at % width; at < end; at = row += width) {
      each_vector<S, hot>(
          at, std::min(row + width, end), numel,
          [&](auto lanes) SAFE_OPS_LAMBDA {
            table.load(lanes.at - row, k);
            body(lanes, k);
          },
          pause);
    }
  }
}

template <auto value>
using Constant = std::integral_constant<decltype(value), value>;

template <class F>
auto with_walk(Walk walk, F f) {
  if (walk == Walk::Flat) return f(Constant<Walk::Flat>{});
  return walk == Walk::Planes ? f(Constant<Walk::Planes>{}) : f(Constant<Walk::Columns>{});
}

template <class F>
auto with_act(Act kind, F f) {
  switch (kind) {
    case Act::Relu:
      return f(Constant<Act::Relu>{});
    case Act::Clamp:
      return f(Constant<Act::Clamp>{});
    case Act::Leaky:
      return f(Constant<Act::Leaky>{});
    case Act::Silu:
      return f(Constant<Act::Silu>{});
    case Act::Hardswish:
      return f(Constant<Act::Hardswish>{});
    default:
      return f(Constant<Act::None>{});
  }
}

}  // namespace
}  // namespace safe_ops::cpu
