// BatchNorm's per-channel formulas, for every back end. They run once a channel, so they use double.
#pragma once

#include "../backend.h"

namespace safe_ops::math {

struct Moments {
  double count = 0, mean = 0, squares = 0;  // squares: the sum of squared deviations from the mean

  // From the sum and the sum of squares of (x - pivot). The nearer the pivot to the mean, the less cancels.
  SAFE_OPS_INLINE static Moments around(double pivot, double count, double sum, double sum_of_squares) {
    const double offset = sum * (1 / count);
    const double squares = sum_of_squares - sum * offset;
    return {count, pivot + offset, squares < 0 ? 0 : squares};
  }

  // The pairwise update of Chan, Golub and LeVeque. One of the two counts must be positive.
  SAFE_OPS_INLINE void merge(const Moments& other) {
    const double share = other.count / (count + other.count);
    const double gap = other.mean - mean;
    squares += other.squares + gap * count * share * gap;
    mean += gap * share;
    count += other.count;
  }
};

// Rounding to bfloat16 can carry a NaN's payload into the sign. No constant has a payload, so the inner loops
// need no test for it.
template <class Real>
SAFE_OPS_INLINE Real without_payload(double value) {
  return value != value ? Real(NAN) : Real(value);
}

// These two hold no branch, so that a loop over channels can be vectorised. The count must be above 1.
template <class Real>
SAFE_OPS_INLINE void update_running(Real& mean, Real& variance, double momentum, const Moments& batch) {
  mean = Real((1 - momentum) * mean + momentum * batch.mean);
  variance = Real((1 - momentum) * variance + momentum * (batch.squares / (batch.count - 1)));
}

// `out` is the channel's place in the first row of the constants.
template <class Real>
SAFE_OPS_INLINE void write_constants(Real* out, int64_t channels, double mean, double variance, double eps,
                                     double weight, double bias) {
  const double invstd = 1 / sqrt(variance + eps);
  const double lost = (mean - Real(mean)) * weight * invstd;  // by rounding the mean
  out[kMean * channels] = without_payload<Real>(mean);
  out[kScale * channels] = without_payload<Real>(weight * invstd);
  out[kShift * channels] = without_payload<Real>(bias - (Real(mean) == mean ? 0 : lost));
  out[kInvStd * channels] = without_payload<Real>(invstd);
  out[kWeight * channels] = without_payload<Real>(weight);
}

// Writes what the call asks for of channel c's sum(g) and sum(g * (x - mean)).
template <class Real>
SAFE_OPS_INLINE void store_sums(const Backward& call, int64_t c, double sum, double dot) {
  const int64_t channels = call.shape.channels;
  const Real* constants = static_cast<const Real*>(call.stage.constants);
  if (call.dbias) static_cast<Real*>(call.dbias)[c] = Real(sum);
  if (call.dweight) static_cast<Real*>(call.dweight)[c] = Real(dot * constants[kInvStd * channels + c]);
  if (call.sums) {
    call.sums[c] = sum;
    call.sums[channels + c] = dot;
    if (c == 0) call.sums[2 * channels] = double(call.shape.per_channel());
  }
}

// dx = g * scale + (x - mean) * slope + offset. The call's totals, if any, stand in for `sum` and `dot`.
template <class Real>
SAFE_OPS_INLINE void input_gradient_terms(const Backward& call, int64_t c, double sum, double dot, Real& offset,
                                          Real& slope) {
  const int64_t channels = call.shape.channels;
  const Real* constants = static_cast<const Real*>(call.stage.constants);
  const double count = call.totals ? call.totals[2 * channels] : double(call.shape.per_channel());
  const double share = constants[kScale * channels + c] * (-1 / count);
  const double invstd = constants[kInvStd * channels + c];
  offset = without_payload<Real>(share * (call.totals ? call.totals[c] : sum));
  slope = without_payload<Real>(share * invstd * invstd * (call.totals ? call.totals[channels + c] : dot));
}

}  // namespace safe_ops::math
