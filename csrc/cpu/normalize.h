// Backend::normalize and Backend::moments: the norms' statistics. Included through isa.h.
#pragma once

#include "forward.h"
#include "sums.h"

namespace safe_ops::cpu {
namespace {

constexpr int64_t kPivotShare = 16;

// Each slice sums its distances from a pivot: the mean of its first sixteenth. Whatever the data, the squares
// about that pivot are at most 17 times those about the mean, so neither a large mean nor an outlier cancels.
template <class S>
class Statistics {
 public:
  Statistics(const Plan& plan, const void* x, Workspace& workspace)
      : plan_(plan),
        x_(x),
        partials_(plan, workspace),
        pivot_stride_(plan.padded_width()),
        pivots_(plan, 2 * pivot_stride_, workspace) {}

  // Leaves the mean and the squared deviations of slice `index` in its partials.
  void measure(Channels channels, int64_t index, int thread) const {
    const Slice slice = plan_.slice(index);
    Slice lead = slice;
    lead.rows.end = slice.rows.begin + ceil_div(slice.rows.size(), kPivotShare);
    if (plan_.walk == Walk::Planes && slice.rows.size() < kPivotShare) {
      const int64_t length = round_up(ceil_div(slice.span.size() * slice.rows.size(), kPivotShare), kLineElements);
      lead.span.end = std::min(slice.span.begin + length, slice.span.end);
    }
    double* first = partials_.first(channels.sample, index);
    double* second = partials_.second(channels.sample, index);
    Real* pivots = pivots_[thread];
    const Table<S, 1> table(plan_, pivots + pivot_stride_);
    const Channels own{{channels.begin, channels.end}};  // the table holds this sample alone

    std::fill(pivots + channels.begin, pivots + channels.end, Real(0));
    table.fill(plan_, own, pivots);
    sum(channels, lead, index, thread, table);
    const double share = 1.0 / plan_.count(lead);
#pragma omp simd
    for (int64_t c = channels.begin; c < channels.end; ++c) pivots[c] = Real(first[c] * share);

    table.fill(plan_, own, pivots);
    sum(channels, slice, index, thread, table);
    const double count = plan_.count(slice);
#pragma omp simd
    for (int64_t c = channels.begin; c < channels.end; ++c) {
      const auto moments = math::Moments::around(pivots[c], count, first[c], second[c]);
      first[c] = moments.mean;
      second[c] = moments.squares;
    }
  }

  // Merges the slices into the first one, and calls f(means, squared deviations, count), indexed by channel.
  template <class F>
  void finish(Channels channels, F f) const {
    double* mean = partials_.first(channels.sample, 0);
    double* squares = partials_.second(channels.sample, 0);
    double count = plan_.count(plan_.slice(0));
    for (int64_t s = 1; s < plan_.slices; ++s) {
      const double more = plan_.count(plan_.slice(s));
      const double* other_mean = partials_.first(channels.sample, s);
      const double* other_squares = partials_.second(channels.sample, s);
#pragma omp simd
      for (int64_t c = channels.begin; c < channels.end; ++c) {
        math::Moments merged{count, mean[c], squares[c]};
        merged.merge({more, other_mean[c], other_squares[c]});
        mean[c] = merged.mean;
        squares[c] = merged.squares;
      }
      count += more;
    }
    f(mean, squares, count);
  }

 private:
  using Real = typename S::Real;
  using V = typename S::V;

  __attribute__((noinline)) void sum(Channels channels, const Slice& part, int64_t index, int thread,
                                     Table<S, 1> pivots) const {
    partials_.sum(channels, part, index, thread, pivots, [x = x_](auto lanes, const V* k, V& a, V& b) SAFE_OPS_LAMBDA {
      const V distance = lanes.keep(lanes.load(x) - k[0]);
      a += distance;
      b = S::fma(distance, distance, b);
    });
  }

  const Plan& plan_;
  const void* x_;
  Partials<S> partials_;
  int64_t pivot_stride_;
  PerThread<Real> pivots_;
};

// Writes the constants of some channels, whose variances are `squares` / `count`, and updates their running statistics.
template <class Real, class Given>
void finish_channels(const Norm& norm, int64_t channel_count, Range channels, const Given* mean, const Given* squares,
                     double count) {
  const double momentum = norm.momentum, eps = norm.eps;
  if (norm.training && norm.running_mean && count > 1) {
    Real* const running_mean = static_cast<Real*>(norm.running_mean);
    Real* const running_var = static_cast<Real*>(norm.running_var);
#pragma omp simd
    for (int64_t c = channels.begin; c < channels.end; ++c) {
      math::update_running(running_mean[c], running_var[c], momentum, {count, mean[c], squares[c]});
    }
  }
  Real* const constants = static_cast<Real*>(norm.constants);
  // A missing parameter's values wait in the row of the constants that they are about to become.
  const auto parameter = [&](const void* given, ConstantRow row, Real missing) {
    if (!given) std::fill_n(constants + row * channel_count + channels.begin, channels.size(), missing);
    return given ? static_cast<const Real*>(given) : constants + row * channel_count;
  };
  const Real* const weight = parameter(norm.weight, kWeight, 1);
  const Real* const bias = parameter(norm.bias, kShift, 0);
#pragma omp simd
  for (int64_t c = channels.begin; c < channels.end; ++c) {
    math::write_constants(constants + c, channel_count, mean[c], squares[c] / count, eps, weight[c], bias[c]);
  }
}

template <class S>
void normalize_groups(const Forward& call, const Norm& norm, Workspace& workspace) {
  const Shape& shape = call.shape;
  const math::GroupConstants<typename S::Real> constants(norm.constants, shape);
  for (int64_t c = 0; c < shape.channels; ++c) constants.store(c, constants.channel_from(norm, c));

  // Where a group lies in one piece, it is measured as one long channel.
  const bool whole = shape.outer == 1;
  const Plan plan(shape, true), measured(whole ? shape.groups_as_channels() : shape, true);
  const int64_t members = measured.unit, spread = shape.group / members;
  const Statistics<S> statistics(measured, call.stages[0].x, workspace);
  const StageRunner<S> runner(plan, call, 0, workspace);
  measured.sum_then_apply(
      call.mask, [&](Channels channels, int64_t slice, int thread) { statistics.measure(channels, slice, thread); },
      [&](Channels channels) {
        const Channels planned{{channels.begin * spread, channels.end * spread}, channels.sample};
        statistics.finish(channels, [&](const double* mean, const double* squares, double count) {
          int64_t c = channels.begin;
          each_group(shape, plan, planned, [&](int64_t g, int64_t, int64_t) {
            // The channels' means are summed as their distances from the first.
            double sum = 0, between = 0, within = 0;
            for (int64_t i = c; i < c + members; ++i) {
              const double distance = mean[i] - mean[c];
              sum += distance;
              between += distance * distance;
              within += squares[i];
            }
            const auto of_means = math::Moments::around(mean[c], members, sum, between);
            const math::Moments moments{count * members, of_means.mean, within + count * of_means.squares};
            c += members;
            constants.store(g, constants.group_from(moments, norm.eps));
          });
        });
        runner.load_constants(planned);
      },
      runner);
}

template <class S>
void run_normalize(const Forward& call, const Norm& norm, Workspace& workspace) {
  using Real = typename S::Real;
  if (call.shape.group) return normalize_groups<S>(call, norm, workspace);
  const int64_t channel_count = call.shape.channels;
  const Range all{0, channel_count};
  if (!norm.training) {
    finish_channels<Real>(norm, channel_count, all, static_cast<const Real*>(norm.running_mean),
                          static_cast<const Real*>(norm.running_var), 1);
    return run_forward<S>(call, workspace);
  }
  if (const double* moments = norm.moments) {
    finish_channels<Real>(norm, channel_count, all, moments, moments + channel_count, moments[2 * channel_count]);
    return run_forward<S>(call, workspace);
  }
  const Plan plan(call.shape, true);
  const Statistics<S> statistics(plan, call.stages[0].x, workspace);
  const StageRunner<S> runner(plan, call, 0, workspace);
  plan.sum_then_apply(
      call.mask, [&](Channels channels, int64_t slice, int thread) { statistics.measure(channels, slice, thread); },
      [&](Channels channels) {
        statistics.finish(channels, [&](const double* mean, const double* squares, double count) {
          finish_channels<Real>(norm, channel_count, channels, mean, squares, count);
        });
        runner.load_constants(channels);
      },
      runner);
}

template <class S>
void run_moments(Shape shape, const void* x, double* out, Workspace& workspace) {
  const Plan plan(shape, true);
  const Statistics<S> statistics(plan, x, workspace);
  plan.sum_then_apply(
      false, [&](Channels channels, int64_t slice, int thread) { statistics.measure(channels, slice, thread); },
      [&](Channels channels) {
        statistics.finish(channels, [&](const double* mean, const double* squares, double) {
          for (int64_t c = channels.begin; c < channels.end; ++c) {
            out[c] = mean[c];
            out[shape.channels + c] = squares[c];
          }
        });
      },
      [](Run) {});
  out[2 * shape.channels] = double(shape.per_channel());
}

}  // namespace
}  // namespace safe_ops::cpu
