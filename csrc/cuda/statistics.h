// Backend::moments and Backend::normalize: BatchNorm's statistics in one pass over x.
//
// A thread runs Welford's update on its values less the first of them. The subtraction removes a large mean,
// and the update stays accurate if that first value is an outlier. Threads then restate their moments in
// double, as sums around the channel's first element, and these simply add.
#pragma once

#include "../math/channel.h"
#include "forward.h"
#include "reduce.h"

namespace safe_ops::cuda {

template <class D>
struct Statistics {
  using Dtype = D;
  using Real = typename D::Real;
  using Input = Pack;
  static constexpr int kPacks = 4;

  const void* x;
  Shape shape;
  Norm norm;
  double* moments;  // the result if given, in place of the norm's constants

  SAFE_OPS_DEVICE Input read(Span span) const { return load<D>(x, span); }

  SAFE_OPS_DEVICE double first_of(int64_t channel) const {
    return D::widen(static_cast<const typename D::Bits*>(x)[channel * shape.inner]);
  }

  template <int width>
  class Tally {
   public:
    SAFE_OPS_DEVICE Tally(const Statistics&, const ChannelMap&, int64_t) {}

    SAFE_OPS_DEVICE void add(const Statistics&, const Input& input, Span, unsigned lanes) {
      const auto v = D::unpack(input);
      if (count_ == 0) {
#pragma unroll
        for (int i = 0; i < D::kLanes; ++i) {
          if (has_lane(lanes, i)) pivot_[slot(i)] = v[i];
        }
      }
      count_ += width == 1 ? __popc(lanes) : 1;
      last_lanes_ = lanes;

      Array<Real, width> sum, squares;
#pragma unroll
      for (int i = 0; i < D::kLanes; ++i) {
        const int s = slot(i);
        const Real gap = has_lane(lanes, i) ? v[i] - pivot_[s] - mean_[s] : Real(0);
        sum[s] = i == s ? gap : sum[s] + gap;
        squares[s] = D::fma(gap, gap, i == s ? squares_[s] : squares[s]);
      }
      const Real share = 1 / Real(count_);
#pragma unroll
      for (int s = 0; s < width; ++s) {
        const Real step = sum[s] * share;
        mean_[s] += step;
        squares_[s] = D::fma(-sum[s], step, squares[s]);
      }
    }

    SAFE_OPS_DEVICE Array<Pair, width> result(const Statistics& sum, const ChannelMap& map, int64_t at) const {
      Array<Pair, width> pairs;
      ChannelCursor cursor(map, at);
#pragma unroll
      for (int s = 0; s < width; ++s, cursor.advance(map)) {
        // Only the tensor's last pack can lack a column. Its gap of zero changed nothing but the count.
        const double count = count_ - (width > 1 && !has_lane(last_lanes_, s));
        const double offset = double(pivot_[s]) - sum.first_of(cursor.channel) + double(mean_[s]);
        pairs[s] = {count * offset, std::fma(count * offset, offset, double(squares_[s]))};
      }
      return pairs;
    }

   private:
    SAFE_OPS_DEVICE static int slot(int lane) { return width == 1 ? 0 : lane; }

    int count_ = 0;
    unsigned last_lanes_ = D::kAllLanes;
    Array<Real, width> pivot_ = {}, mean_ = {}, squares_ = {};
  };

  SAFE_OPS_DEVICE void finish(int64_t channel, const Pair& total) const {
    math::Moments batch;
    if (norm.training) {
      batch = norm.moments ? math::Moments{norm.moments[2 * shape.channels], norm.moments[channel],
                                           norm.moments[shape.channels + channel]}
                           : math::Moments::around(first_of(channel), double(shape.per_channel()), total.x, total.y);
    }
    if (moments) {
      moments[channel] = batch.mean;
      moments[shape.channels + channel] = batch.squares;
      if (channel == 0) moments[2 * shape.channels] = batch.count;
    } else {
      write_constants(channel, batch);
    }
  }

  // It also updates the running statistics. `batch` is read only in training.
  SAFE_OPS_DEVICE void write_constants(int64_t c, const math::Moments& batch) const {
    Real* running_mean = static_cast<Real*>(norm.running_mean);
    Real* running_var = static_cast<Real*>(norm.running_var);
    const double mean = norm.training ? batch.mean : running_mean[c];
    const double variance = norm.training ? batch.squares / batch.count : running_var[c];
    if (norm.training && running_mean && batch.count > 1) {
      math::update_running(running_mean[c], running_var[c], norm.momentum, batch);
    }
    const double weight = norm.weight ? static_cast<const Real*>(norm.weight)[c] : 1;
    const double bias = norm.bias ? static_cast<const Real*>(norm.bias)[c] : 0;
    math::write_constants(static_cast<Real*>(norm.constants) + c, shape.channels, mean, variance, norm.eps, weight,
                          bias);
  }
};

template <class D>
void run_moments(const Shape& shape, const void* x, double* out, Workspace& workspace) {
  reduce(Statistics<D>{x, shape, Norm{}, out}, shape, workspace);
}

template <class D>
void run_normalize(const Forward& call, const Norm& norm, Workspace& workspace) {
  const Statistics<D> statistics = {call.stages[0].x, call.shape, norm, nullptr};
  if (norm.training && !norm.moments) {
    reduce(statistics, call.shape, workspace);
  } else {
    finish_without_sums(statistics, call.shape.channels, workspace);
  }
  run_forward<D>(call, workspace);
}

}  // namespace safe_ops::cuda
