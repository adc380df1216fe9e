// Two sums a channel, over one slice. Included through isa.h.
#pragma once

#include "choose.h"
#include "scratch.h"
#include "table.h"

namespace safe_ops::cpu {
namespace {

// The two results of each sample, slice and channel, and the threads' running sums for columns.
//
// A slice is read as kSumParts parts side by side, each in order, so that the constants and the sums are fetched
// once for several vectors.
template <class S>
class Partials {
 public:
  using Real = typename S::Real;

  Partials(const Plan& plan, Workspace& workspace)
      : plan_(plan),
        stride_(plan.padded_width()),
        results_(allocate<double>(workspace, 2 * plan.shape.samples * plan.slices * plan.shape.channels)),
        columns_(plan, plan.walk == Walk::Columns ? 2 * stride_ : 0, workspace) {}

  double* first(int64_t sample, int64_t slice) const {
    return results_ + 2 * (sample * plan_.slices + slice) * plan_.shape.channels;
  }
  double* second(int64_t sample, int64_t slice) const { return first(sample, slice) + plan_.shape.channels; }

  // Runs add(lanes, constants, a, b) over `part` and leaves the totals of a and b in slice `index`'s results.
  // The table is the sample's own.
  template <int kRows, class Add>
  SAFE_OPS_INLINE void sum(Channels channels, const Slice& part, int64_t index, int thread, Table<S, kRows> table,
                           Add add) const {
    const int64_t n = channels.sample;
    if (plan_.walk == Walk::Planes) {
      sum_planes(channels, part, table, add, first(n, index), second(n, index));
    } else {
      Real* a = columns_[thread];
      sum_columns(n * plan_.sample_elements, part.rows, table, add, a, a + stride_);
      fold(a, first(n, index));
      fold(a + stride_, second(n, index));
    }
  }

 private:
  using V = typename S::V;
  static constexpr int kRunVectors = 16;  // that are added up before they join the total

  template <int kRows, class Add>
  SAFE_OPS_INLINE void sum_planes(Range channels, const Slice part, Table<S, kRows> table, Add add, double* out_a,
                                  double* out_b) const {
    const int64_t inner = plan_.shape.inner, sample = plan_.shape.channels * inner, numel = plan_.numel;
    V sums[kMaxBand][2], k[kRows];
    for (int64_t i = 0; i < channels.size(); ++i) sums[i][0] = sums[i][1] = V{};
    const auto sum_parts = [&](int64_t at, int64_t end, int64_t gap, auto parts, V* total) SAFE_OPS_LAMBDA {
      // Short runs start from zero: after an outlier, a long one would round every term the same way.
      for (constexpr int64_t run = kRunVectors * S::kLanes; at < end; at += run) {
        V a[2] = {}, b[2] = {};  // two pairs take turns, so that an addition need not wait for the one before
        each_vector<S>(at, std::min(at + run, end), numel - (parts - 1) * gap, [&](auto lanes) SAFE_OPS_LAMBDA {
#pragma GCC unroll 4
          for (int p = 0; p < decltype(parts)::value; ++p, lanes.at += gap) add(lanes, k, a[p % 2], b[p % 2]);
        });
        total[0] += a[0] + a[1];
        total[1] += b[0] + b[1];
      }
    };
    // The parts are the planes of several samples, or else the quarters of one. A lone row is best read in order.
    for (int64_t n = part.rows.begin, samples; n < part.rows.end; n += samples) {
      samples = part.rows.end - n >= kSumParts ? kSumParts : 1;
      const int64_t size = part.span.size(),
                    quarter = plan_.shape.outer == 1 ? 0 : size / (kSumParts * S::kLanes) * S::kLanes;
      const int64_t length = samples > 1 ? size : quarter;
      int64_t start = n * sample + channels.begin * inner + part.span.begin;
      for (int64_t i = 0; i < channels.size(); ++i, start += inner) {
        table.broadcast(channels.begin + i, k);
        sum_parts(start, start + length, samples > 1 ? sample : length, Constant<kSumParts>{}, sums[i]);
        if (samples == 1) sum_parts(start + kSumParts * length, start + size, 0, Constant<1>{}, sums[i]);
      }
    }
    for (int64_t i = 0; i < channels.size(); ++i) {
      out_a[channels.begin + i] = S::sum(sums[i][0]);
      out_b[channels.begin + i] = S::sum(sums[i][1]);
    }
  }

  template <int kRows, class Add>
  SAFE_OPS_INLINE void sum_columns(int64_t origin, Range rows, Table<S, kRows> table, Add add, Real* sums_a,
                                   Real* sums_b) const {
    const int64_t width = plan_.width, numel = plan_.numel,
                  end = origin + std::min(rows.end * width, plan_.sample_elements);
    std::fill_n(sums_a, 2 * stride_, Real(0));
    const auto sum_rows = [&](int64_t start, int64_t gap, auto parts) SAFE_OPS_LAMBDA {
      const int64_t room = numel - (parts - 1) * gap;
      each_vector<S>(start, std::min(start + width, end), room, [&](auto lanes) SAFE_OPS_LAMBDA {
        const int64_t column = lanes.at - start;
        V k[kRows], a = {}, b = {};
        table.load(column, k);
#pragma GCC unroll 4
        for (int part = 0; part < decltype(parts)::value; ++part, lanes.at += gap) add(lanes, k, a, b);
        write(sums_a + column, read<V>(sums_a + column) + a);
        write(sums_b + column, read<V>(sums_b + column) + b);
      });
    };
    const int64_t begin = origin + rows.begin * width, gap = (end - begin) / width / kSumParts * width;
    for (int64_t start = begin; start < begin + gap; start += width) sum_rows(start, gap, Constant<kSumParts>{});
    for (int64_t start = begin + kSumParts * gap; start < end; start += width) sum_rows(start, 0, Constant<1>{});
  }

  __attribute__((noinline)) void fold(const Real* columns, double* out) const {
    const int64_t channels = plan_.shape.channels, inner = plan_.shape.inner;
    std::fill_n(out, channels, 0.0);
    for (const Real* row = columns; row < columns + plan_.width; row += channels * inner) {
      for (int64_t i = 0; i < inner; ++i) {
#pragma omp simd
        for (int64_t c = 0; c < channels; ++c) out[c] += row[c * inner + i];
      }
    }
  }

  const Plan& plan_;
  int64_t stride_;
  double* results_;
  PerThread<Real> columns_;
};

}  // namespace
}  // namespace safe_ops::cpu
