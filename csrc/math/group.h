// The formulas of GroupNorm and InstanceNorm, for every back end.
//
// Backward keeps a few values for each channel and for each group. A back end expands them to BatchNorm's constants for
// every channel of every sample, and then runs BatchNorm's loops.
#pragma once

#include "channel.h"

namespace safe_ops::math {

// A view of the constants: see GroupRow. Groups are counted through all samples.
template <class Real>
class GroupConstants {
 public:
  struct Channel {
    Real weight, bias;
  };

  struct Group {
    Real mean, lost, invstd, variance;

    // dx = g * scale + (x - mean) * slope + offset. `sum` and `dot` are the group's totals of weight * g and of
    // weight * g * (x - mean).
    SAFE_OPS_INLINE void input_gradient_terms(const Shape& shape, double sum, double dot, Real& offset,
                                              Real& slope) const {
      const double share = -double(invstd) / double(shape.per_channel() * shape.group);
      const double exact_slope = share * invstd * weight_gradient(sum, dot);
      offset = without_payload<Real>(share * sum - lost * exact_slope);
      slope = without_payload<Real>(exact_slope);
    }

    // What one of its channels adds to dweight, from that channel's sum(g) and sum(g * (x - mean)).
    SAFE_OPS_INLINE double weight_gradient(double sum, double dot) const { return (dot - lost * sum) * invstd; }
  };

  SAFE_OPS_INLINE GroupConstants(const void* constants, const Shape& shape, int64_t groups)
      : data_(static_cast<Real*>(const_cast<void*>(constants))), channels_(shape.channels), groups_(groups) {}
  SAFE_OPS_INLINE GroupConstants(const void* constants, const Shape& shape)
      : GroupConstants(constants, shape, shape.groups()) {}

  SAFE_OPS_INLINE static Channel channel_from(const Norm& norm, int64_t c) {
    return {without_payload<Real>(norm.weight ? static_cast<const Real*>(norm.weight)[c] : 1),
            without_payload<Real>(norm.bias ? static_cast<const Real*>(norm.bias)[c] : 0)};
  }

  SAFE_OPS_INLINE static Group group_from(const Moments& moments, double eps) {
    const double mean = moments.mean, variance = moments.squares / moments.count;
    return {without_payload<Real>(mean), Real(mean) == mean ? Real(0) : without_payload<Real>(mean - Real(mean)),
            without_payload<Real>(1 / sqrt(variance + eps)), Real(variance)};
  }

  SAFE_OPS_INLINE Channel channel(int64_t c) const { return {data_[c], data_[channels_ + c]}; }
  SAFE_OPS_INLINE Group group(int64_t g) const {
    return {at(kGroupMean, g), at(kGroupLost, g), at(kGroupInvStd, g), at(kGroupVariance, g)};
  }

  SAFE_OPS_INLINE void store(int64_t c, const Channel& channel) const {
    data_[c] = channel.weight;
    data_[channels_ + c] = channel.bias;
  }

  SAFE_OPS_INLINE void store(int64_t g, const Group& group) const {
    at(kGroupMean, g) = group.mean;
    at(kGroupLost, g) = group.lost;
    at(kGroupInvStd, g) = group.invstd;
    at(kGroupVariance, g) = group.variance;
  }

  // Writes kMean, kScale and kShift for one channel of a group. `out` is its place in the first of those rows.
  SAFE_OPS_INLINE static void expand(const Group& group, const Channel& channel, Real* out, int64_t row_length) {
    const Real scale = channel.weight * group.invstd;
    out[kMean * row_length] = group.mean;
    out[kScale * row_length] = scale;
    out[kShift * row_length] = channel.bias - group.lost * scale;
  }

 private:
  SAFE_OPS_INLINE Real& at(GroupRow row, int64_t g) const { return data_[2 * channels_ + row * groups_ + g]; }

  Real* data_;
  int64_t channels_, groups_;
};

}  // namespace safe_ops::math
