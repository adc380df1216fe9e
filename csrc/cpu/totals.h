// What backward does between its two passes. Included through isa.h.
#pragma once

#include "groups.h"
#include "sums.h"

namespace safe_ops::cpu {
namespace {

// The rows of backward's table that follow kMean, kScale and kShift.
enum { kOffset = kStageRows, kSlope, kBackwardRows };

// Takes each channel's sum(g) and sum(g * (x - mean)) to the parameters' gradients, and to the table's rows for dx.
template <class S>
class Totals {
 public:
  using Real = typename S::Real;

  Totals(const Backward& call, const Plan& plan, Table<S, kBackwardRows> table, Workspace& workspace)
      : call_(call),
        plan_(plan),
        table_(table),
        terms_(call.training && call.dx ? allocate<Real>(workspace, 2 * call.shape.samples * call.shape.channels)
                                        : nullptr) {}

  // Adds up the slices in the first one.
  void finish(Channels channels, const Partials<S>& partials) const {
    double* sums = partials.first(channels.sample, 0);
    double* dots = partials.second(channels.sample, 0);
    for (int64_t s = 1; s < plan_.slices; ++s) {
      const double* more_sums = partials.first(channels.sample, s);
      const double* more_dots = partials.second(channels.sample, s);
#pragma omp simd
      for (int64_t c = channels.begin; c < channels.end; ++c) {
        sums[c] += more_sums[c];
        dots[c] += more_dots[c];
      }
    }
    if (!call_.shape.group) {
      for (int64_t c = channels.begin; c < channels.end; ++c) math::store_sums<Real>(call_, c, sums[c], dots[c]);
    }
    load_terms(channels, sums, dots);
  }

  void load_terms(Channels channels, const double* sums, const double* dots) const {
    if (!terms_) return;
    const int64_t length = plan_.shape.channels, size = call_.shape.group;
    Real *const offsets = terms_ + 2 * channels.sample * length, *const slopes = offsets + length;
    if (size) {
      const math::GroupConstants<Real> constants(call_.stage.constants, call_.shape);
      each_group(call_.shape, plan_, channels, [&](int64_t g, int64_t first, int64_t c) {
        double sum = 0, dot = 0;
        for (int64_t i = 0; i < size; ++i) {
          sum += constants.channel(c + i).weight * sums[first + i];
          dot += constants.channel(c + i).weight * dots[first + i];
        }
        Real offset, slope;
        constants.group(g).input_gradient_terms(call_.shape, sum, dot, offset, slope);
        std::fill_n(offsets + first, size, offset);
        std::fill_n(slopes + first, size, slope);
      });
    } else {
      for (int64_t c = channels.begin; c < channels.end; ++c) {
        math::input_gradient_terms<Real>(call_, c, sums[c], dots[c], offsets[c], slopes[c]);
      }
    }
    table_.fill(plan_, channels, offsets, 2, kOffset);
  }

  // With groups, the parameters' gradients wait until every sample is finished.
  void add_samples(const Partials<S>& partials, Workspace& workspace) const {
    const Shape& shape = call_.shape;
    if (!shape.group || !(call_.dweight || call_.dbias)) return;
    const math::GroupConstants<Real> constants(call_.stage.constants, shape);
    double *const dweight = allocate<double>(workspace, 2 * shape.channels), *const dbias = dweight + shape.channels;
    std::fill_n(dweight, 2 * shape.channels, 0.0);
    plan_.each_sample([&](Channels channels) {
      const double *sums = partials.first(channels.sample, 0), *dots = partials.second(channels.sample, 0);
      each_group(shape, plan_, channels, [&](int64_t g, int64_t first, int64_t c) {
        const auto group = constants.group(g);
        for (int64_t i = 0; i < shape.group; ++i) {
          dweight[c + i] += group.weight_gradient(sums[first + i], dots[first + i]);
          dbias[c + i] += sums[first + i];
        }
      });
    });
    if (call_.dweight) std::copy_n(dweight, shape.channels, static_cast<Real*>(call_.dweight));
    if (call_.dbias) std::copy_n(dbias, shape.channels, static_cast<Real*>(call_.dbias));
  }

 private:
  const Backward& call_;
  const Plan& plan_;
  Table<S, kBackwardRows> table_;
  Real* terms_;
};

}  // namespace
}  // namespace safe_ops::cpu
