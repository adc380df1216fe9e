// Backend::moments and Backend::normalize.
#include "harness.h"

namespace {

enum class Source { Batch, Given, Running };

void check_norm(Harness& h, const Shape& shape, Source source) {
  h.begin(shape);
  const int64_t channels = shape.channels;
  const double count = double(shape.per_channel());
  Values x = h.normal(h.format, shape.numel());
  for (int64_t i = 0; i < shape.numel(); ++i) x[i] = h.format.round(x[i] + reference::channel_of(shape, i) % 5);
  const Values w = h.normal(h.real, channels), b = h.normal(h.real, channels);
  const Values old_mean = h.normal(h.real, channels), old_var = h.normal(h.real, channels, 2, 0.2);
  const Tensor input = h.tensor(x), fresh = h.output(shape), weight(h.real, w), bias(h.real, b);
  const Tensor running_mean(h.real, old_mean), running_var(h.real, old_var);
  const Tensor constants(h.real, kConstantRows * channels);
  const Tensor& y = h.coin() ? input : fresh;

  // Given moments are those of a batch of their own, so that the call cannot pass by computing x's.
  reference::Moments batch(shape, x);
  const double total = source == Source::Given ? 3 * count : count;
  if (source == Source::Given) batch.mean = h.normal(kFloat64, channels), batch.squares.assign(channels, 2 * total);
  Values packed = batch.mean;
  packed.insert(packed.end(), batch.squares.begin(), batch.squares.end());
  packed.push_back(total);
  const Tensor given(kFloat64, packed);

  Norm norm;
  norm.training = source != Source::Running;
  norm.momentum = 0.25, norm.eps = 0.125, norm.constants = constants.data();
  if (h.coin()) norm.weight = weight.data();
  if (h.coin()) norm.bias = bias.data();
  if (!norm.training || h.coin()) norm.running_mean = running_mean.data(), norm.running_var = running_var.data();
  if (source == Source::Given) norm.moments = given.doubles();
  h.backend.normalize(h.call_for(shape, {input.data(), constants.data(), {}}, y.data()), norm, h.scratch);

  for (int64_t c = 0; c < channels; ++c) {
    const bool updates = norm.training && norm.running_mean;
    const double mean = 0.75 * old_mean[c] + 0.25 * batch.mean[c];
    const double variance = 0.75 * old_var[c] + 0.25 * batch.squares[c] / (total - 1);
    h.near("running mean", c, running_mean[c], updates ? mean : old_mean[c], updates * h.arithmetic(4));
    h.near("running variance", c, running_var[c], updates ? variance : old_var[c],
           updates * h.arithmetic(4 * variance));
  }
  for (int64_t i = 0; i < shape.numel(); ++i) {
    const int64_t c = reference::channel_of(shape, i);
    const double mean = norm.training ? batch.mean[c] : old_mean[c];
    const double variance = norm.training ? batch.squares[c] / total : old_var[c];
    const double scale = (norm.weight ? w[c] : 1) / std::sqrt(variance + norm.eps);
    const double expected = (x[i] - mean) * scale + (norm.bias ? b[c] : 0);
    const double size = 4 * (std::fabs(x[i] - mean) + 1) * std::fabs(scale) + std::fabs(b[c]);
    h.near("y", i, y[i], expected, h.arithmetic(size) + h.rounding(expected));
  }
}

// The tolerance is relative to the variance, and for the mean to the standard deviation.
void check_moments(Harness& h, const Shape& shape, const Values& x) {
  h.begin(shape);
  const double tolerance = h.real.bytes == 8 ? 1e-10 : 1e-5, count = double(shape.per_channel());
  const Tensor input = h.tensor(x), out(kFloat64, 2 * shape.channels + 1);
  h.backend.moments(h.format.dtype, shape, input.data(), out.doubles(), h.scratch);
  const reference::Moments expected(shape, x);
  for (int64_t c = 0; c < shape.channels; ++c) {
    const double spread = std::sqrt(expected.squares[c] / count);
    h.near("mean", c, out[c], expected.mean[c], tolerance * spread);
    h.near("squares", c, out[shape.channels + c], expected.squares[c], tolerance * expected.squares[c]);
  }
  h.near("count", 0, out[2 * shape.channels], count, 0);
}

}  // namespace

void check_normalize(Harness& h) {
  for (const Shape& shape : kShapes) {
    for (const Source source : {Source::Batch, Source::Given, Source::Running}) check_norm(h, shape, source);
    Values x = h.normal(h.format, shape.numel());
    check_moments(h, shape, x);
    x[shape.inner - 1] = NAN;  // next to the second channel, which must not notice
    check_moments(h, shape, x);
  }
}

void check_stability(Harness& h) {
  // The last has enough slices for the second kernel to combine warps.
  for (const Shape& shape : {Shape{4, 2, 9000}, {500, 3, 49}, {3000, 3, 4}, {9000, 8, 1}, {200001, 3, 1}}) {
    const int64_t n = shape.numel();
    Values x = h.normal(h.format, n, 1000, 1);
    check_moments(h, shape, x);
    x[0] = x[n - 1] = h.format.round(-60000);  // the first is the pivot of a thread and of a channel
    check_moments(h, shape, x);
    check_moments(h, shape, Values(n, h.format.round(100.125)));
  }
}
