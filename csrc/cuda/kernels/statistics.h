// Backend::moments and Backend::normalize: BatchNorm's statistics in one pass over x.
//
// Values are summed as their distances from a centre, and little cancels as long as that is near their mean. A thread
// starts from its first pack and moves the centre after each batch, so neither a large mean nor an outlier costs
// accuracy. A block restates its result in double, around the channel's first element, and such sums simply add.
#pragma once

#include "../../math/channel.h"
#include "reduce.h"

namespace safe_ops::cuda {

struct Statistics {
  using Call = StatisticsCall;
  using Input = Pack;
  static constexpr int kBatch = kPacksInFlight;

  struct Partial {
    Real count, centre, sum, squares;

    SAFE_OPS_INLINE void move_centre(Real to) {
      const Real step = to - centre, rest = D::fma(-count, step, sum);
      *this = {count, to, rest, D::fma(-step, sum + rest, squares)};
    }

    SAFE_OPS_INLINE void merge(Partial other) {
      if (count == 0) centre = other.centre;
      if (other.count == 0) return;
      const Real between = D::fma(other.centre - centre, other.count * (1 / (count + other.count)), centre);
      move_centre(between);
      other.move_centre(between);
      *this = {count + other.count, between, sum + other.sum, squares + other.squares};
    }
  };

  SAFE_OPS_INLINE static Input read(const Call& call, Span span) { return load(call.x, span); }

  template <int width>
  class Tally {
   public:
    SAFE_OPS_INLINE Tally(const Call&, const ChannelMap&, Index) {}

    SAFE_OPS_INLINE void add(const Call&, const Input& input, const Visit& visit, bool is_first) {
      const Lanes v = unpack(input);
      if constexpr (width == 1) {
        // A plane that starts inside a pack may leave a thread's first pack with no lanes.
        if ((is_first || !kPlanes) && counts_[0] == 0) centre_[0] = mean_of(v, visit.lanes);
      } else {
#pragma unroll
        for (int s = 0; s < width; ++s) {
          if (is_first && count_of(s) == 0 && has_lane(visit.lanes, s)) centre_[s] = v[s];
        }
      }
#pragma unroll
      for (int i = 0; i < kLanes; ++i) {
        const int s = width == 1 ? 0 : i;
        const Real distance = has_lane(visit.lanes, i) ? v[i] - centre_[s] : Real(0);
        sum_[s] += distance;
        squares_[s] = D::fma(distance, distance, squares_[s]);
      }
#pragma unroll
      for (int s = 0; s < kCounts; ++s) counts_[s] += width == 1 ? __popc(visit.lanes) : has_lane(visit.lanes, s);
    }

    SAFE_OPS_INLINE void settle() {
#pragma unroll
      for (int s = 0; s < width; ++s) {
        Partial moved = partial(s);
        moved.move_centre(D::fma(moved.sum, 1 / Real(max(count_of(s), 1)), moved.centre));
        centre_[s] = moved.centre;
        sum_[s] = moved.sum;
        squares_[s] = moved.squares;
      }
    }

    SAFE_OPS_INLINE Partial partial(int s) const { return {Real(count_of(s)), centre_[s], sum_[s], squares_[s]}; }

   private:
    static constexpr int kCounts = kGeneral ? width : 1;  // whole packs give every lane the same count

    // It is exact if they are all the same.
    SAFE_OPS_INLINE static Real mean_of(const Lanes& v, unsigned lanes) {
      Real one = 0, sum = 0;
#pragma unroll
      for (int i = 0; i < kLanes; ++i) one = has_lane(lanes, i) ? v[i] : one;
#pragma unroll
      for (int i = 0; i < kLanes; ++i) sum += has_lane(lanes, i) ? v[i] - one : Real(0);
      return D::fma(sum, 1 / Real(max(__popc(lanes), 1)), one);
    }

    SAFE_OPS_INLINE int count_of(int s) const { return counts_[kCounts == 1 ? 0 : s]; }

    Array<int, kCounts> counts_ = {};
    Array<Real, width> centre_ = {}, sum_ = {}, squares_ = {};
  };

  SAFE_OPS_INLINE static Pair widen(const Call& call, Index channel, const Partial& partial) {
    const double step = partial.centre - first_of(call, channel), sum = partial.sum;
    const double moved = fma(double(partial.count), step, sum);
    return {moved, fma(step, sum + moved, double(partial.squares))};
  }

  SAFE_OPS_INLINE static void finish(const Call& call, int64_t channel, const Pair& total) {
    const int64_t channels = call.shape.channels;
    math::Moments batch;
    if (const double* given = call.norm.moments) {
      batch = {given[2 * channels], given[channel], given[channels + channel]};
    } else if (call.norm.training) {
      batch =
          math::Moments::around(first_of(call, channel), double(call.shape.per_channel()), total.first, total.second);
    }
    if (call.moments) {
      call.moments[channel] = batch.mean;
      call.moments[channels + channel] = batch.squares;
      if (channel == 0) call.moments[2 * channels] = batch.count;
    } else {
      write_constants(call.norm, channels, channel, batch);
    }
  }

 private:
  SAFE_OPS_INLINE static double first_of(const Call& call, int64_t channel) {
    return D::widen(static_cast<const Bits*>(call.x)[channel * call.shape.inner]);
  }

  // It also updates the running statistics. `batch` is read only in training.
  SAFE_OPS_INLINE static void write_constants(const Norm& norm, int64_t channels, int64_t c,
                                              const math::Moments& batch) {
    Real* running_mean = static_cast<Real*>(norm.running_mean);
    Real* running_var = static_cast<Real*>(norm.running_var);
    const double mean = norm.training ? batch.mean : running_mean[c];
    const double variance = norm.training ? batch.squares / batch.count : running_var[c];
    if (norm.training && running_mean && batch.count > 1) {
      math::update_running(running_mean[c], running_var[c], norm.momentum, batch);
    }
    const double weight = norm.weight ? static_cast<const Real*>(norm.weight)[c] : 1;
    const double bias = norm.bias ? static_cast<const Real*>(norm.bias)[c] : 0;
    math::write_constants(static_cast<Real*>(norm.constants) + c, channels, mean, variance, norm.eps, weight, bias);
  }
};

using PlaneStatistics = PlaneSums<Statistics>;
using ColumnStatistics = ColumnSums<Statistics>;
using FinishStatistics = FinishSums<Statistics>;

}  // namespace safe_ops::cuda
