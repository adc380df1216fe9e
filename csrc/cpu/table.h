// Per-channel constants, and walking a tensor with those of each vector at hand. Included through isa.h.
#pragma once

#include "lanes.h"
#include "plan.h"

namespace safe_ops::cpu {
namespace {

// `kRows` constants for each channel of each sample, laid out for a plan's walk.
template <class S, int kRows>
struct Table {
  using Real = typename S::Real;
  using V = typename S::V;
  Real* data = nullptr;
  int64_t stride = 0;

  Table() = default;
  Table(const Plan& plan, Real* memory) : data(memory), stride(plan.padded_width()) {}
  Table(const Plan& plan, Workspace& workspace)
      : Table(plan, allocate<Real>(workspace, plan.shape.samples * kRows * plan.padded_width())) {}

  SAFE_OPS_INLINE Real* row(int r) const { return data + r * stride; }

  SAFE_OPS_INLINE Table of_sample(int64_t n) const {
    Table part = *this;
    part.data = row(0) + n * kRows * stride;
    return part;
  }

  // Copies some channels of the first `rows` rows of a [rows][channels] array. Columns start again after the
  // last, so that a vector can be read from any of them.
  void fill(const Plan& plan, Channels channels, const void* source, int rows = kRows, int first_row = 0) const {
    const bool columns = plan.walk == Walk::Columns;
    const int64_t inner = columns ? plan.shape.inner : 1, length = plan.width + (columns ? S::kLanes : 0);
    for (int r = 0; r < rows; ++r) {
      const Real* from = static_cast<const Real*>(source) + r * plan.shape.channels;
      for (int64_t start = 0; start < length; start += plan.shape.channels * inner) {
        Real* to = of_sample(channels.sample).row(first_row + r) + start;
        const int64_t end = std::min(channels.end, ceil_div(length - start, inner));
        if (inner == 1) {
          if (channels.begin < end) std::copy(from + channels.begin, from + end, to + channels.begin);
        } else {
          for (int64_t c = channels.begin; c < end; ++c) std::fill_n(to + c * inner, inner, from[c]);
        }
      }
    }
  }

  SAFE_OPS_INLINE void broadcast(int64_t channel, V* k) const {
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) k[r] = S::splat(row(r)[channel]);
  }

  // Leaves the first `kept` lanes as they are.
  SAFE_OPS_INLINE void broadcast_after(int kept, int64_t channel, V* k) const {
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) k[r] = S::select(first_lanes(kept), k[r], S::splat(row(r)[channel]));
  }

  SAFE_OPS_INLINE void load(int64_t column, V* k) const {
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) k[r] = read<V>(row(r) + column);
  }

  // For Columns: the constants from element `at`, which lies in the row that begins at `row`, up to element `stop`.
  struct Stretch {
    Table table;
    int64_t row, stop;
  };

  // A vector that runs on into other samples is a stretch of its own, whose constants are gathered in `seam`.
  __attribute__((noinline)) Stretch stretch(const Plan& plan, int64_t at, int64_t end, Real* seam) const {
    const int64_t size = plan.sample_elements, n = at / size, stop = (n + 1) * size;
    if (std::min(at + S::kLanes, end) <= stop) return {of_sample(n), at - (at - n * size) % plan.width, stop};
    Table gathered;
    gathered.data = seam;
    gathered.stride = S::kLanes;
    for (int lane = 0; lane < S::kLanes; ++lane) {
      const int64_t element = std::min(at + lane, end - 1);
      const Table own = of_sample(element / size);
      for (int r = 0; r < kRows; ++r) gathered.row(r)[lane] = own.row(r)[element % size % plan.width];
    }
    return {gathered, at, at + S::kLanes};
  }
};

// Calls body(lanes, constants) for each vector of `elements`, in order. Vectors run on from one plane or row into
// the next, so all but the last are whole, and as well aligned as the first.
template <Walk walk, class S, int kRows, class Body>
SAFE_OPS_INLINE void traverse(const Plan& plan, const Table<S, kRows> table, Range elements, Body body) {
  constexpr int lanes = S::kLanes;
  typename S::V k[kRows] = {};
  const int64_t end = elements.end, wholes_end = end - elements.size() % lanes;
  int64_t at = elements.begin;
  if constexpr (walk == Walk::Flat) {
    each_whole<S>(at, wholes_end, [&](Whole<S> whole) SAFE_OPS_LAMBDA { body(whole, k); });
  } else if constexpr (walk == Walk::Planes) {
    const int64_t inner = plan.shape.inner, channels = plan.shape.channels, plane = at / inner;
    int64_t c = plane % channels, stop = (plane + 1) * inner;
    for (;; stop += inner) {
      table.broadcast(c, k);
      each_whole<S>(at, std::min(stop, wholes_end), [&](Whole<S> whole) SAFE_OPS_LAMBDA { body(whole, k); });
      if (stop >= end) break;
      if (++c == channels) c = 0;
      if (at == stop) continue;
      table.broadcast_after(int(stop - at), c, k);
      if (at == wholes_end) break;
      body(Whole<S>{at}, k);
      at += lanes;
    }
  } else {
    const int64_t width = plan.width;
    typename S::Real seam[kRows * lanes];
    while (at < end) {
      const auto stretch = table.stretch(plan, at, end, seam);
      const Table<S, kRows> own = stretch.table;
      if (at == wholes_end) {
        own.load(at - stretch.row, k);
        break;
      }
      const int64_t stop = std::min(stretch.stop, wholes_end);
      for (int64_t row = stretch.row; at + lanes <= stop; row += width) {
        each_whole<S>(at, std::min(row + width + lanes - 1, stop), [&](Whole<S> whole) SAFE_OPS_LAMBDA {
          own.load(whole.at - row, k);
          body(whole, k);
        });
      }
    }
  }
  if (at < end) body(Part<S>{at, int(end - at), at + lanes <= plan.numel}, k);
}

}  // namespace
}  // namespace safe_ops::cpu
