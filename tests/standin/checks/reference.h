// What the back end should compute, in double and written from the definitions, with nothing from csrc/math.
#pragma once

#include "buffers.h"

namespace reference {

inline int64_t channel_of(const Shape& shape, int64_t i) {
  return i / shape.inner % shape.channels;
}

// Wider than double, since 1 + tanh and 1 - tanh^2 cancel.
inline long double tanh_argument(double v) {
  return std::sqrt(2 / M_PI) * (v + 0.044715 * v * v * v);
}

inline double activate(const Activation& act, double v) {
  switch (act.kind) {
    case Act::Relu:
      return v < 0 ? 0 : v;
    case Act::Hardtanh:
      return v < act.a ? act.a : v > act.b ? act.b : v;
    case Act::LeakyRelu:
      return v > 0 ? v : v * act.a;
    case Act::Silu:
      return v / (1 + std::exp(-v));
    case Act::Hardswish:
      return v * std::clamp(v + 3, 0.0, 6.0) / 6;
    case Act::Gelu:
      return v * std::erfc(-v / std::sqrt(2.0)) / 2;
    case Act::GeluTanh:
      return double(v * (1 + std::tanh(tanh_argument(v))) / 2);
    case Act::Mish:
      return v * std::tanh(std::log1p(std::exp(v)));
    case Act::Elu:
      return v > 0 ? v : act.a * std::expm1(v);
    case Act::None:
      return v;
  }
  __builtin_unreachable();
}

inline bool passes(const Activation& act, double v) {
  if (act.kind == Act::Hardtanh) return v > act.a && v < act.b;
  return v > 0 || (act.kind == Act::Relu && std::isnan(v));
}

inline double gradient(const Activation& act, double v, double dy) {
  const double sigmoid = 1 / (1 + std::exp(-v));
  switch (act.kind) {
    case Act::None:
      return dy;
    case Act::Relu:
    case Act::Hardtanh:
      return passes(act, v) ? dy : 0;
    case Act::LeakyRelu:
      return passes(act, v) ? dy : dy * act.a;
    case Act::Silu:
      return dy * (sigmoid + v * sigmoid * (1 - sigmoid));
    case Act::Hardswish:
      return v <= -3 ? 0 : v < 3 ? dy * (2 * v + 3) / 6 : dy;
    case Act::Gelu:
      return dy * (std::erfc(-v / std::sqrt(2.0)) / 2 + v * std::exp(-v * v / 2) / std::sqrt(2 * M_PI));
    case Act::GeluTanh: {
      const long double t = std::tanh(tanh_argument(v));
      return double(dy * (1 + t + v * (1 - t * t) * std::sqrt(2 / M_PI) * (1 + 3 * 0.044715 * v * v)) / 2);
    }
    case Act::Mish: {
      const long double t = std::tanh(std::log1p(std::exp(static_cast<long double>(v))));
      return double(dy * (t + v * sigmoid * (1 - t * t)));
    }
    case Act::Elu:
      return v > 0 ? dy : dy * act.a * std::exp(v);
  }
  __builtin_unreachable();
}

// The sum of term(element, channel) for each channel.
template <class Term>
Values sum_by_channel(const Shape& shape, Term term) {
  std::vector<long double> sums(shape.channels);
  for (int64_t i = 0; i < shape.numel(); ++i) sums[channel_of(shape, i)] += term(i, channel_of(shape, i));
  return {sums.begin(), sums.end()};
}

struct Moments {
  Values mean, squares;

  Moments(const Shape& shape, const Values& x) {
    mean = sum_by_channel(shape, [&](int64_t i, int64_t) { return x[i]; });
    for (double& m : mean) m /= double(shape.per_channel());
    squares = sum_by_channel(shape, [&](int64_t i, int64_t c) { return (x[i] - mean[c]) * (x[i] - mean[c]); });
  }
};

}  // namespace reference
