// Backend::forward.
#include "harness.h"

namespace {

Values random_constants(Harness& h, const Shape& shape) {
  return h.normal(h.real, kConstantRows * shape.channels);
}

void check_stage(Harness& h, const Shape& shape, const Activation& act, bool normalized) {
  h.begin(shape, act);
  const int64_t n = shape.numel(), channels = shape.channels;
  const Values x = h.normal(h.format, n, 0, 2), r = h.normal(h.format, n), k = random_constants(h, shape);
  const Tensor input = h.tensor(x), residual = h.tensor(r), fresh = h.output(shape), constants(h.real, k, h.offset());
  const Mask mask(n);
  const bool adds = h.coin(), activate_first = h.coin();
  const Tensor& y = h.coin() ? fresh : adds && h.coin() ? residual : input;

  Forward call =
      h.call_for(shape, {input.data(), normalized ? constants.data() : nullptr, act, activate_first}, y.data());
  call.residual = adds ? residual.data() : nullptr;
  call.alpha = h.coin() ? 1 : -0.75;
  call.mask = has_mask(act.kind) ? mask.data() : nullptr;
  h.backend.forward(call, h.scratch);

  for (int64_t i = 0; i < n; ++i) {
    const auto constant = [&](int row) { return k[row * channels + reference::channel_of(shape, i)]; };
    double v = x[i], error = 0;  // the most that v may be off by
    if (normalized) {
      v = (v - constant(kMean)) * constant(kScale) + constant(kShift);
      error = h.arithmetic(std::fabs(v) + std::fabs(constant(kShift))) + h.rounding(v);
    }
    if (adds && !activate_first) v = std::fma(call.alpha, r[i], v), error += h.rounding(v);
    const bool passes = reference::passes(act, v);
    if (call.mask && reference::passes(act, v - error) == passes && reference::passes(act, v + error) == passes) {
      h.require(mask[i] == passes, "mask bit", i);
    }
    error = 1.5 * error + h.arithmetic(std::fabs(v));  // no activation is steeper than 1.5
    v = reference::activate(act, v), error += h.rounding(v);
    if (adds && activate_first) v = std::fma(call.alpha, r[i], v), error += h.rounding(v);
    h.near("y", i, y[i], v, error);
  }
  for (int64_t i = n; call.mask && i % 8; ++i) h.require(!mask[i], "mask bit beyond the end", i);
}

}  // namespace

void check_forward(Harness& h) {
  for (const Activation& act : kActivations) {
    for (const Shape& shape : kShapes) check_stage(h, shape, act, true);
    for (int64_t n = 1; n <= 35; ++n) check_stage(h, {1, 1, n}, act, false);
    for (int64_t n : {255, 1023, 1024, 1025, 2047, 2049, 4096, 4101, 9001}) check_stage(h, {1, 1, n}, act, false);
  }
}

// NaN, infinities, signed zeros and the bounds themselves, where the results are exact.
void check_special_values(Harness& h) {
  Values x = {NAN, -INFINITY, INFINITY, -0.0, 0, 6, -1, 1, 7, h.format.smallest(), -h.format.smallest()};
  x.resize(16);  // whole packs, so that alignment alone picks the kernel
  const Shape shape = {1, 1, int64_t(x.size())};
  for (const Activation& act :
       {Activation{Act::Relu}, {Act::Hardtanh, 0, 6}, {Act::LeakyRelu, 0.5}, {Act::LeakyRelu, 0}}) {
    h.begin(shape, act);
    const Tensor input = h.tensor(x), y = h.output(shape), dx = h.output(shape);
    const Tensor dy = h.tensor(Values(x.size(), INFINITY));
    const Mask mask(shape.numel());
    Forward call = h.call_for(shape, {input.data(), nullptr, act}, y.data());
    call.mask = mask.data();
    h.backend.forward(call, h.scratch);
    Backward back;
    back.dtype = call.dtype, back.shape = shape, back.stage.act = act;
    back.dy = dy.data(), back.mask = mask.data(), back.dx = dx.data();
    h.backend.backward(back, h.scratch);
    for (int64_t i = 0; i < shape.numel(); ++i) {
      const double expected = h.format.round(reference::activate(act, x[i]));
      h.near("y", i, y[i], expected, 0);
      h.require(std::isnan(expected) || std::signbit(y[i]) == std::signbit(expected), "sign", i);
      h.require(mask[i] == reference::passes(act, x[i]), "mask bit", i);
      h.near("dx", i, dx[i], reference::gradient(act, x[i], INFINITY), 0);
    }
  }
}

// A chain in one call has the bits of its steps taken one call each: normalise, add and activate.
void check_chains(Harness& h) {
  int count = 0;
  for (const Shape& shape : kShapes) {
    h.begin(shape);
    const Values first = h.normal(h.format, shape.numel());
    const Tensor residual = h.tensor(first), carried = h.tensor(first), value = h.output(shape), y = h.output(shape);
    Forward chain = h.call_for(shape, {}, y.data());
    chain.stage_count = 1 + count++ % kMaxStages;
    chain.residual = h.coin() ? residual.data() : nullptr;
    chain.alpha = 0.3;
    std::vector<Tensor> kept;
    for (int s = 0; s < chain.stage_count; ++s) {
      Stage& stage = chain.stages[s];
      stage.x = kept.emplace_back(h.tensor(h.normal(h.format, shape.numel()))).data();
      if (h.generator() % 4) stage.constants = kept.emplace_back(h.real, random_constants(h, shape)).data();
      stage.act = kActivations[h.generator() % std::size(kActivations)];
      stage.activate_first = h.coin();

      const auto step = [&](const Stage& part, const Tensor& to, bool adds = false) {
        Forward call = h.call_for(shape, part, to.data());
        if (adds) call.residual = carried.data(), call.alpha = s ? 1 : chain.alpha;
        h.backend.forward(call, h.scratch);
      };
      step({stage.x, stage.constants, {}}, value);
      if (stage.activate_first) step({value.data(), nullptr, stage.act}, value);
      step({value.data(), nullptr, {}}, carried, s || chain.residual);
      if (!stage.activate_first) step({carried.data(), nullptr, stage.act}, carried);
    }
    h.backend.forward(chain, h.scratch);
    for (int64_t i = 0; i < shape.numel(); ++i) h.require(std::isfinite(y[i]), "finite value", i);
    h.require(y == carried, "bits of the chain", chain.stage_count);
  }
}
